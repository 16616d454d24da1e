"""What all jobs share."""

import io
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bench.models.site import Site
from bench.models.spec import ModelSpec
from bench.store.records import Failure, Record

EXAMPLES = 3  # images kept per cell, for the report


@dataclass(frozen=True, kw_only=True, eq=False)
class Job(ABC):
    label: str
    spec: ModelSpec

    @property
    @abstractmethod
    def size(self) -> int:
        """Its share of the progress bar: epochs, or images."""

    @property
    @abstractmethod
    def ids(self) -> list[str]:
        """What fails if the job does."""

    @abstractmethod
    def work(self, site: Site) -> Iterator[Record]: ...

    def run(self, site: Site) -> Iterator[Record]:
        """An error in a plugin fails this job alone."""
        try:
            yield from self.work(site)
        except Exception as error:
            yield from self.failures(explain(error))

    def failures(self, reason: str) -> list[Failure]:
        return [Failure(failed, reason) for failed in self.ids]


def explain(error: Exception) -> str:
    """The error, and the innermost line outside a library at which it arose."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if "site-packages" not in frame.filename), frames[-1])
    file = frame.filename.replace("\\", "/").rpartition("/")[2]
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]} ({file}, line {frame.lineno})"


def spans(start: int, stop: int, chunk: int) -> Iterator[tuple[int, int]]:
    """The images from `start` to `stop`, cut at multiples of the chunk size."""
    while start < stop:
        end = min(stop, (start // chunk + 1) * chunk)
        yield start, end
        start = end


def pack_examples(**arrays: Tensor) -> bytes:
    """The first few of each, images rounded to 8 bits. They are for display, and never for judging."""
    packed = {
        name: (values * 255).round().clamp(0, 255).to(torch.uint8) if values.is_floating_point() else values
        for name, values in ((name, values[:EXAMPLES].detach().cpu()) for name, values in arrays.items())
    }
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, **{name: values.numpy() for name, values in packed.items()})
    return buffer.getvalue()
