"""Long-lived worker processes. They only compute: their records come back to the one process that writes."""

import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait

import torch

from bench.jobs.base import Job
from bench.models.site import Site
from bench.store.records import Record
from bench.workspace import Workspace


class Workers:
    """One process per device listed. A process that dies or stalls fails its job and is replaced."""

    def __init__(self, site: Site, devices: Sequence[torch.device], time_limit: float | None) -> None:
        self.workers = [_Worker(site.workspace, device, site.keep_stale) for device in devices]
        self.time_limit = time_limit

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Record]]:
        waiting = deque(jobs)
        while True:
            for worker in self.workers:
                if worker.job is None and waiting:
                    worker.begin(waiting.popleft())
            busy = {worker: worker.job for worker in self.workers if worker.job}
            if not busy:
                return
            ready = wait([worker.pipe for worker in busy], timeout=0.5)
            for worker, job in busy.items():
                records = worker.receive(job) if worker.pipe in ready else self._enforce_limit(worker, job)
                yield from ((job, record) for record in records)

    def _enforce_limit(self, worker: "_Worker", job: Job) -> Sequence[Record]:
        if self.time_limit is None or worker.silence() < self.time_limit:
            return []
        worker.stop()
        return job.failures(f"no epoch or chunk finished within the time limit of {self.time_limit:g} s")

    def close(self) -> None:
        for worker in self.workers:
            worker.stop()


_STARTED, _FINISHED = "started", "finished"


class _Worker:
    pipe: Connection

    def __init__(self, workspace: Workspace, device: torch.device, keep_stale: bool) -> None:
        self.arguments = (workspace, device, keep_stale, torch.get_num_threads())
        self.process: multiprocessing.process.BaseProcess | None = None
        self.job: Job | None = None
        self.heard: float | None = None

    def begin(self, job: Job) -> None:
        if self.process is None or not self.process.is_alive():
            # Threads that spin while they wait would starve the other workers.
            os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
            context = multiprocessing.get_context("spawn")  # neither CUDA nor SQLite survives a fork
            self.pipe, far_end = context.Pipe()
            self.process = context.Process(target=_serve, args=(far_end, *self.arguments))
            self.process.start()
            far_end.close()
        self.job, self.heard = job, None
        self.pipe.send(job)

    def silence(self) -> float:
        """Seconds since the last sign of progress. Starting the process does not count."""
        return 0.0 if self.heard is None else time.monotonic() - self.heard

    def receive(self, job: Job) -> Sequence[Record]:
        try:
            message = self.pipe.recv()
        except (EOFError, OSError):
            return job.failures(f"its worker process died (exit code {self.stop()})")
        self.heard = time.monotonic()
        if message == _FINISHED:
            self.job = None
        return [] if isinstance(message, str) else [message]

    def stop(self) -> int | None:
        process, self.process, self.job = self.process, None, None
        if process is None:
            return None
        process.kill()
        process.join()
        self.pipe.close()
        return process.exitcode


def _serve(pipe: Connection, workspace: Workspace, device: torch.device, keep_stale: bool, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # As many threads as a lone process would use: their number changes how sums are rounded, and so the results.
    torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    site = Site(workspace, device, keep_stale)
    while True:
        job = pipe.recv()
        pipe.send(_STARTED)
        for record in job.run(site):
            pipe.send(record)
        pipe.send(_FINISHED)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
