"""What a Slurm job runs: it takes work from the spool until none is left."""

import signal
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import torch

from bench.errors import DiskFullError, InputError
from bench.execution.executor import parse_devices
from bench.execution.serving import Post
from bench.execution.spool import Spool
from bench.execution.workers import Workers
from bench.jobs.base import Job
from bench.jobs.preparation import precision_of
from bench.models.site import Site
from bench.registry import sources


@dataclass(frozen=True, kw_only=True)
class Agent:
    """Started again with the same number, it goes on from its last record."""

    spool: Spool
    size: int  # jobs in the spool
    site: Site
    gpus: int
    cpus: int
    time_limit: float | None
    texts: dict[Path, bytes]  # the run's source files

    def __call__(self, number: int) -> str | None:
        """Returns the reason, if the whole run must end."""
        # submitit would ignore this signal and wait to be killed. There is nothing to save: every write is whole.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        sources.adopt(self.texts)
        numbers: dict[Job, int] = {}
        written = Counter[int]()
        try:
            with closing(Workers(self._posts(), self.time_limit)) as workers:
                for job, record in workers.run(self._claim(number, numbers, written)):
                    self.spool.add(numbers[job], written[numbers[job]], record)
                    written[numbers[job]] += 1
        except (DiskFullError, InputError) as error:
            return str(error)
        return None

    def _posts(self) -> list[Post]:
        devices = parse_devices(",".join(f"cuda:{index}" for index in range(self.gpus)) or "cpu")
        self._check_precision(devices[0])
        threads = max(self.cpus // len(devices), 1)
        return [Post(self.site.workspace, device, self.site.keep_stale, threads) for device in devices]

    def _check_precision(self, device: torch.device) -> None:
        """The run gave every cell its address without seeing the node."""
        if (found := precision_of(device)) != self.site.precision:
            raise InputError(
                f"the node computes in {found}, and the run expects {self.site.precision}; "
                f"give --slurm-precision {found.split()[-1]}, or ask for other nodes"
            )

    def _claim(self, agent: int, numbers: dict[Job, int], written: Counter[int]) -> Iterator[Job]:
        for number in range(self.size):
            if self.spool.claim(number, agent):
                left: Job | None = self.spool.job(number)
                for record in self.spool.records(number):
                    left = left and left.after(record)
                    written[number] += 1
                if left:
                    numbers[left] = number
                    yield left
