"""Choosing where jobs run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from bench.errors import InputError
from bench.execution.serving import Post
from bench.execution.workers import Workers
from bench.jobs.base import Job
from bench.models.site import Site
from bench.store.records import Record


class Executor(Protocol):
    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Record]]:
        """Run the jobs in any order, and yield each one's records in their own order."""

    def close(self) -> None: ...


@dataclass
class InProcess:
    site: Site

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Record]]:
        return ((job, record) for job in jobs for record in job.run(self.site))

    def close(self) -> None:
        pass


def parse_devices(names: str | torch.device | None) -> list[torch.device]:
    """`cpu`, `cuda`, `cuda:1` or a list such as `cuda:0,cuda:1`. By default the GPU, if there is one."""
    devices = []
    for name in str(names or ("cuda" if torch.cuda.is_available() else "cpu")).split(","):
        kind, _, number = name.strip().partition(":")
        if kind not in ("cpu", "cuda") or not (number or "0").isdecimal():
            raise InputError(f"unknown device '{name}'; use cpu, cuda or cuda:N")
        if kind == "cuda" and int(number or 0) >= torch.cuda.device_count():
            raise InputError(f"there is no device {name}: torch sees {torch.cuda.device_count()} CUDA devices")
        devices.append(torch.device("cuda", int(number or 0)) if kind == "cuda" else torch.device("cpu"))
    if len({device.type for device in devices}) > 1:
        raise InputError("CPU and GPU results differ in precision, so one run cannot use both")
    return devices


def open_executor(
    site: Site, devices: list[torch.device], workers: int | None, time_limit: float | None, isolated: bool = False
) -> Executor:
    """`isolated` gives even a lone worker its own process, so that the run outlives a plugin that crashes."""
    count = workers or len(devices)
    if count < len(devices):
        raise InputError(f"{count} workers cannot use {len(devices)} devices; leave --workers out")
    if count > 1 or time_limit or isolated:
        placed = [devices[index % len(devices)] for index in range(count)]
        return Workers(
            [Post(site.workspace, each, site.keep_stale, torch.get_num_threads()) for each in placed], time_limit
        )
    if site.device.type == "cuda":
        torch.cuda.set_device(site.device)
    return InProcess(site)
