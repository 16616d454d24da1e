"""MNIST (LeCun et al. 1998) and Fashion-MNIST (Xiao, Rasul and Vollgraf 2017), padded with black to 32 x 32."""

import gzip
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bench.datasets.arrays import FASHION_CLASSES, from_arrays
from bench.datasets.assembly import numbered
from bench.datasets.base import Dataset, Source, reading
from bench.datasets.download import Download
from bench.errors import InputError

FILES = ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte", "train-images-idx3-ubyte", "train-labels-idx1-ubyte")
PADDING = ((0, 0), (2, 2), (2, 2))  # block sizes of 8 and 16 divide 32, and not 28


@dataclass(frozen=True)
class Mnist(Source):
    """Handwritten digits."""

    folder = "MNIST/raw"  # where torchvision keeps the files, so that one copy serves both
    site = "https://ossci-datasets.s3.amazonaws.com/mnist"
    checksums = (  # in the order of FILES
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
    )
    names = numbered(10)

    def load(self, data_folder: Path) -> Dataset:
        paths = [data_folder / self.folder / name for name in FILES]
        x_test, y_test, x_train, y_train = map(self._array, paths, self.checksums)
        return from_arrays(np.pad(x_test, PADDING), y_test, np.pad(x_train, PADDING), y_train, self.names)

    def _array(self, unpacked: Path, md5: str) -> NDArray[np.uint8]:
        if unpacked.exists():
            return _read_idx(unpacked)
        with suppress(InputError):  # an absent or damaged download is fetched again
            return _read_idx(unpacked.with_suffix(".gz"))
        return _read_idx(Download(f"{self.site}/{unpacked.name}.gz", md5).fetch(unpacked.parent))


@dataclass(frozen=True)
class FashionMnist(Mnist):
    """Ten kinds of clothing."""

    folder = "FashionMNIST/raw"
    site = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
    checksums = (
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
    )
    names = FASHION_CLASSES


def _read_idx(path: Path) -> NDArray[np.uint8]:
    with reading(path):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        axes = 3 if "idx3" in path.name else 1
        shape = np.frombuffer(content, ">u4", count=axes, offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * axes).reshape(shape.tolist())
