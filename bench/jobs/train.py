"""Training one network."""

from collections.abc import Iterator
from dataclasses import dataclass

from bench.jobs.base import Job
from bench.models.site import Site
from bench.store.records import Progress, Record


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainJob(Job):
    member: int
    checkpoint: str  # its file name
    epochs: int

    @property
    def size(self) -> int:
        return self.epochs

    @property
    def ids(self) -> list[str]:
        return [self.checkpoint]

    def work(self, site: Site) -> Iterator[Record]:
        for epochs in site.checkpoints(self.spec)[self.member].train(site.device):
            yield Progress(epochs)
