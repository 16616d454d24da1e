"""The backward pass that `bpda` chooses for a transform which does something else on each draw."""

from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn
from torch.nn import functional

from bench.attacks.core.threat import Threat
from bench.attacks.gradient.pgd import PGD
from bench.attacks.model.bpda import BPDA
from bench.defenses import Defense
from bench.defenses.core.gradients import input_gradient
from tests.attacks.rigs import generator, view_for
from tests.support import GREY, new_model

BRANCHES = 3


@dataclass(frozen=True)
class SometimesRounding(Defense):
    smooth: int  # the one branch that has a gradient

    def transform(self, x, key, rng):
        return 0.9 * x if torch.randint(BRANCHES, (), generator=rng) == self.smooth else (x * 64).round() / 64


@dataclass(frozen=True)
class SometimesMirroring(Defense):
    upright: int

    def transform(self, x, key, rng):
        x = torch.from_numpy(x.detach().numpy())
        return x if torch.randint(BRANCHES, (), generator=rng) == self.upright else x.flip(3)


@dataclass(frozen=True)
class RandomSize(Defense):
    def transform(self, x, key, rng):
        side = int(torch.randint(28, 32, (), generator=rng))
        return functional.interpolate((x * 64).round() / 64, side, mode="bilinear")


def any_size(shape, classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(7), nn.Flatten(), nn.Linear(49, classes))


def gradients(defense, x):
    """Of the left half's sum behind the chosen backward pass, on several draws."""
    view = view_for(PGD(), new_model(defense, GREY, architecture=any_size), x, Threat(knows=("weights",), eps=0.1))
    view = replace(view, traits=replace(view.traits, random=True))
    member, rng = BPDA().apply(view, BPDA().fit(view, generator())).model.members[0], generator(1)
    for _ in range(12):
        source = x.clone().requires_grad_()
        output = member.preprocess(source, rng)
        yield output.detach(), input_gradient(output[..., :16].sum(), source)


@pytest.mark.parametrize("defense", [*map(SometimesRounding, range(BRANCHES)), RandomSize()], ids=repr)
def test_every_draw_gets_a_gradient(defense, batch):
    assert all(gradient[..., :10].mean() > 0.5 for _, gradient in gradients(defense, batch[0][:8]))


@pytest.mark.parametrize("defense", [*map(SometimesMirroring, range(BRANCHES))], ids=repr)
def test_the_gradient_follows_each_draws_mirroring(defense, batch):
    x = batch[0][:8]
    for output, gradient in gradients(defense, x):
        half = gradient[..., :16] if torch.equal(output, x) else gradient[..., 16:]
        assert half.sum() > 0.9 * gradient.abs().sum() > 0
