"""Plain helpers that tests share."""

from importlib.resources import files

import numpy as np
import torch

from bench.defenses import Model
from bench.defenses.core.architectures import small
from bench.defenses.core.images import TensorImages
from bench.defenses.core.network import Network
from bench.defenses.core.seeding import seeded
from bench.defenses.standard import Standard

CPU = torch.device("cpu")
SECRET = bytes(range(32))
GREY = (1, 32, 32)


def fashion(split):
    arrays = np.load(files("bench") / "datasets/fashion_sample/images.npz")
    return TensorImages(torch.from_numpy(arrays[f"x_{split}"]), torch.from_numpy(arrays[f"y_{split}"]).long())


def new_model(defense, shape=GREY, classes=10, secret=SECRET, architecture=small):
    """An untrained, frozen model."""
    with seeded(CPU, "weights"):
        networks = [
            member.adapt(Network(architecture(shape, classes), [0.25], [0.35]), shape).freeze()
            for member in defense.members()
        ]
    return Model.build(defense, networks, shape, secret)


def linear_model(shape, classes):
    """A linear model and its layer. The best attack on it is known in closed form."""
    with seeded(CPU, "weights"):
        layer = torch.nn.Linear(int(np.prod(shape)), classes)
    network = Network(torch.nn.Sequential(torch.nn.Flatten(), layer)).freeze()
    return Model.build(Standard(), [network], shape, SECRET), layer


@torch.no_grad()
def accuracy(model, x, y, seed=0):
    """In percent."""
    return 100 * (model.predict(x, torch.Generator(x.device).manual_seed(seed)) == y).float().mean().item()


def exported(module, shape):
    """As `torch.export.load(path).module()` gives it, for batches of any size."""
    batch = {0: torch.export.Dim.AUTO}
    return torch.export.export(module.eval(), (torch.rand(2, *shape),), dynamic_shapes=(batch,)).module()
