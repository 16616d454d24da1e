"""Dithering as people write it, inside a module and in front of a linear classifier."""

from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

import bench
from bench.attacks.auto import Auto
from bench.attacks.core.losses import margin
from bench.attacks.core.steps import run_chain
from bench.attacks.core.threat import Threat
from bench.attacks.core.traits import probe
from bench.attacks.gradient.pgd import PGD
from bench.attacks.gradient.steer_dither import SteerDither
from bench.attacks.model.stand_in import StandIn
from bench.defenses.blockwise import Blockwise
from bench.defenses.core.model import Model
from bench.defenses.core.network import Network
from bench.defenses.dquant import DoubleQuantization, floyd_steinberg
from bench.defenses.jpeg import JPEG
from bench.defenses.standard import Standard
from tests.attacks import zoo
from tests.support import new_model

SHAPE = (3, 12, 12)
FLOYD = np.array([[0, 0, 0, 7, 0], [0, 3, 5, 1, 0], [0, 0, 0, 0, 0]]) / 16
JARVIS = np.array([[0, 0, 0, 7, 5], [3, 5, 7, 5, 3], [1, 3, 5, 3, 1]]) / 48


def by_loop(x, kernel, serpentine=False):
    values = np.pad(x.numpy(), ((0, 0), (0, 0), (0, 2), (2, 2)))
    for row in range(x.shape[2]):
        way = -1 if serpentine and row % 2 else 1
        for column in range(2, x.shape[3] + 2)[::way]:
            bit = values[..., row, column] > 0.5
            error = values[..., row, column] - bit
            values[..., row : row + 3, column - 2 : column + 3] += error[..., None, None] * kernel[:, ::way]
            values[..., row, column] = bit
    return torch.from_numpy(values[..., :-2, 2:-2])


def by_pillow(x):
    planes = (x * 255).round().byte().flatten(0, 1).numpy()
    return torch.tensor(np.array([Image.fromarray(plane).convert("1") for plane in planes])).view(x.shape).float()


DITHERS = {
    "ours": partial(floyd_steinberg, bits=1),
    "two bits": partial(floyd_steinberg, bits=2),
    "pillow": by_pillow,
    "jarvis": partial(by_loop, kernel=JARVIS),
    "serpentine": partial(by_loop, kernel=FLOYD, serpentine=True),
    "by columns": lambda x: by_pillow(x.mT.contiguous()).mT,
    "enlarged": lambda x: functional.interpolate(floyd_steinberg(x, 1), scale_factor=2, mode="bilinear"),
}


class Dithered(nn.Module):
    def __init__(self, dither):
        super().__init__()
        self.dither, side = dither, dither(torch.zeros(1, *SHAPE)).shape[2]
        self.layer = nn.Conv2d(3, 2, side)

    def forward(self, x):
        return torch.cat([self.layer((self.dither(part) - 0.4) / 0.2).flatten(1) for part in x.detach().split(50)])


def case(name, count):
    module, x = Dithered(DITHERS[name]), 0.1 + 0.8 * torch.rand(count, *SHAPE)
    module.layer.bias.data = torch.tensor([20.0, 0])  # too much to overcome
    return module, x, torch.zeros(count, dtype=torch.long)


@pytest.mark.parametrize(
    ("name", "norm", "eps", "times"),
    [
        ("pillow", "linf", 4 / 255, 1),
        *(pytest.param(name, "l2", 0.3, 1.7, marks=[pytest.mark.full] * (name != "pillow")) for name in DITHERS),
    ],
)
def test_one_scan_gets_further_than_ten_steps_of_pgd(name, norm, eps, times):
    module, x, y = case(name, 64)
    model = Model.build(Standard(), [Network(module).freeze()], SHAPE, bytes(32))
    threat = Threat(knows=("weights", "key"), norm=norm, eps=eps)
    steered, plain = (
        run_chain([StandIn(steps=40), each], model, x, y, threat) for each in (SteerDither(steps=1), PGD(steps=10))
    )
    assert threat.ball.contains(threat.ball.distance(x, steered)).all()
    clean, steered, plain = (margin(module(each), y).mean() for each in (x, steered, plain))
    assert clean - steered > times * (clean - plain) > 0


@pytest.mark.full
def test_auto_steers_a_dither_that_no_surrogate_gradient_gets_through():
    module, x, y = case("ours", 32)
    module.layer.bias.data[0] -= margin(module(x), y).mean() - 4
    threat = {"knows": ["weights", "key"], "norm": "l2", "eps": 0.3}
    table = bench.evaluate(module, x, y, threat=threat, attacks=Auto(steps=5, queries=10))
    left = table.set_index("attack")["robust_acc"]
    assert -left.diff().filter(like="steer-dither").sum() > 40 and left["Auto"] < 40


@pytest.mark.parametrize(
    ("defense", "expected"),
    [
        (DoubleQuantization(), True),
        (DoubleQuantization(bits=4), True),
        (DoubleQuantization(dither=False), False),
        (JPEG(), False),
        (zoo.DetachedShuffle(), False),
        (Blockwise(("shf", "ffx"), 16), False),
    ],
    ids=repr,
)
def test_probing_tells_error_diffusion_from_other_stepped_transforms(defense, expected, batch):
    assert probe(new_model(defense), batch[0][:2]).diffuses_error == expected
