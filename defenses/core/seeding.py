"""Independent, repeatable random streams."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_for(*purpose: object) -> int:
    """A 63-bit seed that depends on the printed values alone."""
    return int.from_bytes(hashlib.sha256(repr(purpose).encode()).digest()[:8]) >> 1


@contextmanager
def seeded(device: torch.device, *purpose: object) -> Iterator[torch.Generator]:
    """A generator for this purpose. The global ones, which dropout, ART and some plugins use, are seeded meanwhile."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    seed = seed_for("global", *purpose)
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else [], device_type="cuda"):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        try:
            yield torch.Generator(device).manual_seed(seed_for(*purpose))
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
