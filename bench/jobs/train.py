"""Training one network."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from bench.jobs.base import Job
from bench.models.site import Site
from bench.store.records import Progress, Record


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainJob(Job):
    member: int
    checkpoint: str  # its file name
    epochs: int
    finished: int = 0

    @property
    def size(self) -> int:
        return self.epochs - self.finished

    @property
    def ids(self) -> list[str]:
        return [self.checkpoint]

    def files(self, site: Site) -> list[Path]:
        return self.spec_files()

    def remainder(self, record: Record) -> "TrainJob":
        return replace(self, finished=record.epochs) if isinstance(record, Progress) else self

    def work(self, site: Site) -> Iterator[Record]:
        for epochs in site.checkpoints(self.spec)[self.member].train(site.device):
            yield Progress(epochs)
