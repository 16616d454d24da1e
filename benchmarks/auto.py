"""`auto` beside pyautoattack, on a panel of models. Our time is that of the whole `bench.evaluate` call.

The published models need BENCH_PUBLISHED, the ResNet-50 needs BENCH_CLASS_PHOTOS (a folder per ImageNet class index),
and our own two need --weights. A model whose files are absent is skipped, and its row says so.
"""

import os
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import functional

import bench
from bench.attacks.core.ball import Ball, Norm
from bench.defenses.core.network import Network
from benchmarks.cases import Case
from benchmarks.peers import PEERS
from benchmarks.pretrained import class_photos
from benchmarks.published import PUBLISHED, load_published
from benchmarks.rig import Cases, Rig, Row, percent, predict, versus

COLUMNS = ["eps", "n", "clean", "robust", "our_robust", "seconds", "our_seconds", "ratio"]
COLUMNS += ["gradients", "our_gradients", "forwards", "our_forwards", "skipped"]
Loaded = tuple[Network, Tensor, Tensor]
_PHOTO_SIDE = 112  # at 224 pixels, pyautoattack takes a quarter of an hour per surviving photo on two cores


class Member(NamedTuple):
    load: Callable[[], Loaded]
    images: int
    eps: dict[Norm, float]
    lacks: str | None
    """The setting that would supply its files, if they are absent."""


def panel(rig: Rig) -> dict[str, Member]:
    def folder(variable: str) -> tuple[Path, str | None]:
        return Path(os.environ.get(variable, "")), None if os.environ.get(variable) else variable

    members = {}
    published, lacks = folder("BENCH_PUBLISHED")
    for name, known in PUBLISHED.items():
        l2 = 0.25 if name.startswith("cifar") else 1.5
        members[name] = Member(partial(load_published, name, published), 200, {"linf": known.eps, "l2": l2}, lacks)
    for name in ("fast-at", "feature-scatter"):
        lacks = None if rig.weights and (rig.weights / f"{name}.safetensors").exists() else "--weights"
        members[name] = Member(partial(_ours, rig, name), 64, {"linf": 8 / 255, "l2": 0.5}, lacks)
    photos, lacks = folder("BENCH_CLASS_PHOTOS")
    members["resnet50"] = Member(partial(_resnet50, photos), 32, {"linf": 0.15 / 255, "l2": 0.065}, lacks)
    return members


def cases(rig: Rig) -> Cases:
    found: Cases = {}
    for name, member in panel(rig).items():
        skipped = partial(dict, skipped=f"needs {member.lacks}")
        for norm, eps in member.eps.items():
            load = cache(partial(_load, member, rig))
            ours = cache(partial(_auto, load, Ball(norm, eps)))
            compare = partial(_compare, load, Ball(norm, eps), ours)
            found[f"{name}/{norm}/ours"] = skipped if member.lacks else ours
            found[f"{name}/{norm}/pyautoattack"] = skipped if member.lacks else compare
    return found


def _load(member: Member, rig: Rig) -> Loaded:
    network, x, y = member.load()
    count = rig.sizes.panel_images or member.images
    return network.to(rig.device), x[:count].to(rig.device), y[:count].to(rig.device)


def _ours(rig: Rig, name: str) -> Loaded:
    return rig.network(name), *rig.data.test.take(0, 1000, rig.device)


def _resnet50(folder: Path) -> Loaded:
    import timm

    body = timm.create_model("resnet50.a1_in1k", pretrained=True)
    files = class_photos(folder)
    photos = (functional.resize(Image.open(path).convert("RGB"), [_PHOTO_SIDE] * 2) for path in files)
    x, y = torch.stack(list(map(functional.to_tensor, photos))), torch.tensor([int(path.parent.name) for path in files])
    return Network(body, body.pretrained_cfg["mean"], body.pretrained_cfg["std"]).freeze(), x, y


def _auto(load: Callable[[], Loaded], ball: Ball) -> Row:
    network, x, y = load()
    threat = bench.Threat(knows=("weights", "key"), norm=ball.norm, eps=ball.eps)
    evaluate = partial(
        bench.evaluate, network.body, normalize=(network.mean, network.std), threat=threat, device=x.device
    )
    evaluate(x[:2], y[:2], attacks="fgsm")  # loads the libraries
    started = time.perf_counter()
    row = evaluate(x, y).set_index("attack").loc["auto"]
    seconds = time.perf_counter() - started
    figures = {"robust": row["robust_acc"], "seconds": seconds, "flags": row["flags"]}
    figures |= {"gradients": row["gradient_passes"], "forwards": row["forward_passes"]}
    return {"eps": ball.eps, "n": len(x), "clean": row["clean_acc"]} | {f"our_{k}": v for k, v in figures.items()}


class _Counting(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network, self.passes = network, {"gradients": 0, "forwards": 0}

    def forward(self, x: Tensor) -> Tensor:
        self.passes["gradients" if x.requires_grad and torch.is_grad_enabled() else "forwards"] += len(x)
        return self.network(x)


def _compare(load: Callable[[], Loaded], ball: Ball, ours: Callable[[], Row]) -> Row:
    (network, x, y), row = load(), ours()
    counting = _Counting(network).eval()
    started = time.perf_counter()
    found = PEERS["pyautoattack"].run(Case(attack="autoattack", norm=ball.norm, eps=ball.eps), counting, x, y)
    seconds = time.perf_counter() - started
    fooled = (predict(network, found) != y) & ball.contains(ball.distance(x, found) * (1 - 1e-5))
    robust = percent((predict(network, x) == y) & ~fooled)
    return row | counting.passes | versus("pyautoattack", seconds, row["our_seconds"]) | {"robust": robust}
