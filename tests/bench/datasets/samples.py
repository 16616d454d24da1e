"""Helpers for the tests of data sets."""

import io
import tarfile

import numpy as np

from tests.support import CPU


def noise(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def everything(images):
    return images.take(0, len(images), CPU)


def levels_and_labels(images):
    """The sorted (grey level, label) pairs of a split of flat images."""
    x, y = everything(images)
    return sorted(zip((255 * x.mean((1, 2, 3))).round().int().tolist(), y.tolist(), strict=True))


def packed(folder):
    """The folder as the bytes of a .tar.gz file."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz") as tar:
        tar.add(folder, folder.name)
    return file.getvalue()
