"""CIFAR-10 and CIFAR-100 (Krizhevsky 2009), in either of their official layouts."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from bench.datasets.arrays import from_arrays
from bench.datasets.assembly import Statistics
from bench.datasets.base import Dataset, Source
from bench.datasets.download import Download, reading

SHAPE = (3, 32, 32)
PIXELS = 3 * 32 * 32
TEST_IMAGES = 10_000
TRAIN_IMAGES = 50_000

Batch = tuple[NDArray[Any], NDArray[Any]]


class _ArrayUnpickler(pickle.Unpickler):
    """Builds arrays and nothing else, so a file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in {("numpy", "ndarray"), ("numpy", "dtype"), ("_codecs", "encode")}:
            return super().find_class(module, name)
        if module in {"numpy.core.multiarray", "numpy._core.multiarray"} and name == "_reconstruct":
            return super().find_class("numpy._core.multiarray", name)
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def _unpickle(path: Path) -> Any:
    with path.open("rb") as file:
        return _ArrayUnpickler(file, encoding="latin1").load()  # written by Python 2


@dataclass(frozen=True)
class _Cifar(Source):
    archive: ClassVar[Download]
    statistics: ClassVar[Statistics]
    train_files: ClassVar[tuple[str, ...]]
    test_file: ClassVar[str]
    binary_folder: ClassVar[str]
    binary_names: ClassVar[str]
    label_bytes: ClassVar[int]  # the last of them is the class
    python_folder: ClassVar[str]
    python_names: ClassVar[str]
    key_prefix: ClassVar[str]

    def load(self, data_folder: Path) -> Dataset:
        binary = (data_folder / self.binary_folder).is_dir()
        folder = data_folder / (self.binary_folder if binary else self.python_folder)
        if not folder.is_dir():
            self.archive.unpack(folder)
        suffix = ".bin" if binary else ""
        train_paths = [folder / (name + suffix) for name in self.train_files]
        x_test, y_test = self._split([folder / (self.test_file + suffix)], TEST_IMAGES)
        has_train = any(path.exists() for path in train_paths)  # a copy for evaluation may leave them all out
        x_train, y_train = self._split(train_paths, TRAIN_IMAGES) if has_train else (None, None)
        names = self._names(folder / (self.binary_names if binary else self.python_names))
        return from_arrays(x_test, y_test, x_train, y_train, names, statistics=self.statistics)

    def _split(self, paths: list[Path], total: int) -> Batch:
        pixels, labels = zip(*(self._batch(path, total // len(paths)) for path in paths), strict=True)
        return np.concatenate(pixels).reshape(total, *SHAPE), np.concatenate(labels)

    def _batch(self, path: Path, count: int) -> Batch:
        with reading(path):
            if path.suffix == ".bin":
                records = np.fromfile(path, np.uint8).reshape(count, self.label_bytes + PIXELS)
                return records[:, self.label_bytes :], records[:, self.label_bytes - 1]
            batch = _unpickle(path)
            return batch["data"].reshape(count, PIXELS), np.reshape(batch[f"{self.key_prefix}labels"], count)

    def _names(self, path: Path) -> list[str]:
        with reading(path):
            if path.suffix == ".txt":
                return path.read_text(encoding="utf-8").split()
            return list(_unpickle(path)[f"{self.key_prefix}label_names"])


@dataclass(frozen=True)
class Cifar10(_Cifar):
    """Normalised as in the thesis's code."""

    archive = Download("https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a")
    statistics = (0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)
    train_files = tuple(f"data_batch_{number}" for number in range(1, 6))
    test_file = "test_batch"
    binary_folder = "cifar-10-batches-bin"
    binary_names = "batches.meta.txt"
    label_bytes = 1
    python_folder = "cifar-10-batches-py"
    python_names = "batches.meta"
    key_prefix = ""


@dataclass(frozen=True)
class Cifar100(_Cifar):
    """With the 100 fine labels."""

    archive = Download("https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85")
    statistics = (0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)
    train_files = ("train",)
    test_file = "test"
    binary_folder = "cifar-100-binary"
    binary_names = "fine_label_names.txt"
    label_bytes = 2
    python_folder = "cifar-100-python"
    python_names = "meta"
    key_prefix = "fine_"
