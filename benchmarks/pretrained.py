"""PGD-50 on pretrained networks at 224 pixels: by `bench.evaluate`, by the whole `bench run`, and by torchattacks.

They need BENCH_CLASS_PHOTOS, a folder per ImageNet class index, and download their weights.
"""

import os
import shutil
from functools import partial
from pathlib import Path

import timm
import torch
from PIL import Image

import bench
from bench.defenses.core.network import Network
from benchmarks.cases import Case
from benchmarks.clock import timed
from benchmarks.peers import PEERS
from benchmarks.rig import Cases, Rig, Row, percent, predict, versus

COLUMNS = ["n", "clean", "robust", "our_robust", "command_robust", "seconds", "our_seconds", "command_seconds"]
COLUMNS += ["ratio", "speedups", "skipped"]
_NETWORKS = {"resnet50": "resnet50.a1_in1k", "vit-tiny": "vit_tiny_patch16_224.augreg_in21k_ft_in1k"}
_EPS = 0.1 / 255  # about half of the photos survive


def cases(rig: Rig) -> Cases:
    return {name: partial(_compare, rig, model) for name, model in _NETWORKS.items()}


def class_photos(folder: Path) -> list[Path]:
    """By their names, which mixes the classes."""
    return sorted(folder.glob("*/*.*"), key=lambda path: path.name)


def _compare(rig: Rig, model: str) -> Row:
    if not (folder := os.environ.get("BENCH_CLASS_PHOTOS")):
        return {"skipped": "needs BENCH_CLASS_PHOTOS"}
    files, body = class_photos(Path(folder))[: rig.sizes.photos], timm.create_model(model, pretrained=True)
    config = timm.data.resolve_model_data_config(body)
    network = Network(body, config["mean"], config["std"]).freeze().to(rig.device)
    read = timm.data.create_transform(**config | {"mean": (0, 0, 0), "std": (1, 1, 1)})
    x = torch.stack([read(Image.open(path).convert("RGB")) for path in files]).to(rig.device)
    y = torch.tensor([int(path.parent.name) for path in files], device=rig.device)
    threat = bench.Threat(knows=("weights", "key"), eps=_EPS)
    evaluate = partial(
        bench.evaluate, body, normalize=(config["mean"], config["std"]), threat=threat, device=rig.device
    )
    evaluate(x[:2], y[:2], attacks="fgsm")  # loads the libraries
    ours = timed(lambda: evaluate(x, y, attacks="pgd-50").set_index("attack").loc["pgd-50"])
    theirs = timed(partial(PEERS["torchattacks"].run, Case(attack="pgd", eps=_EPS, steps=50), network, x, y))
    return {
        "n": len(x),
        "clean": ours.result["clean_acc"],
        "robust": percent((predict(network, x) == y) & (predict(network, theirs.result) == y)),
        "our_robust": ours.result["robust_acc"],
        "speedups": ours.result["speedups"],
        **versus("torchattacks", theirs.seconds, ours.seconds),
        **_by_command(rig, model, files),
    }


def _by_command(rig: Rig, model: str, files: list[Path]) -> Row:
    photos = rig.folder()
    for path in files:
        (photos / path.parent.name).mkdir(exist_ok=True)
        shutil.copy(path, photos / path.parent.name)
    registry = rig.registry(
        datasets={"photos": {"use": "folder", "path": str(photos), "classes": "imagenet"}},
        defenses={"plain": {"use": "standard", "network": f"timm/{model}", "checkpoint": "pretrained"}},
        matrices={
            "timed": {"dataset": "photos", "defenses": ["plain"], "threats": {"white-box": ["pgd-50"]}, "eps": _EPS}
        },
    )
    where = ("--registry", registry, "--out", registry.parent, "--device", rig.device)
    seconds = timed(partial(rig.bench, "run", "--matrix", "timed", *where)).seconds
    row = bench.results("timed", out=registry.parent).set_index("attack").loc["pgd-50"]
    return {"command_seconds": seconds, "command_robust": row["robust_acc"]}
