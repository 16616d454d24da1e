"""Fixtures for every test: real images, and small models trained on them once."""

import functools
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from bench.defenses.core.memory import keep_freed_memory
from bench.defenses.core.recipe import Recipe
from bench.defenses.core.training import Training
from tests.support import CPU, SECRET, fashion, new_model

# The hub's client overflows on a timeout of over 24 days, as is set to mean "never" in front of a slow mirror.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT", "10")), 86_400))
keep_freed_memory()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded_globals():
    """A test gives the same result on each run, whichever tests ran before it."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture
def rng():
    return torch.Generator().manual_seed(0)


@pytest.fixture(scope="session")
def train_data():
    return fashion("train")


@pytest.fixture(scope="session")
def batch():
    """200 test images and their labels."""
    return fashion("test").take(0, 200, CPU)


@pytest.fixture(scope="session")
def trained(train_data):
    """`trained(defense)`: a small model, shared between tests, so never edit it."""

    @functools.cache
    def train(defense, epochs=2, secret=SECRET):
        model = new_model(defense, secret=secret)
        for member in model.members:
            Training(member, train_data, Recipe(epochs=epochs, lr=0.05, crop_padding=0), seed=0).run()
        return model

    return train


@pytest.fixture(scope="session")
def cifar10_folder():
    folder = Path(os.environ.get("BENCH_DATA", "unset"))
    if not any(folder.glob("cifar-10-batches-*")):
        pytest.skip("needs CIFAR-10 in the folder that BENCH_DATA names")
    return folder
