"""A run: plan, train, examine, attack, and store what comes back."""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from filelock import FileLock, Timeout
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from bench.errors import InputError
from bench.execution.executor import Executor
from bench.jobs.base import Job
from bench.models.site import Site
from bench.planner import Plan, Planner, Selection
from bench.registry.study import Study
from bench.store import records
from bench.store.database import Store
from bench.workspace import Workspace


def validate(study: Study, site: Site, selection: Selection) -> None:
    """Everything that can be refused before any work."""
    selection.check(study)
    for subject in study.subjects:
        site.validate(subject.spec)


@contextmanager
def sole_writer(workspace: Workspace) -> Iterator[Store]:
    """The database, for the one process that may write to it. The lock goes when its process does."""
    workspace.results.mkdir(parents=True, exist_ok=True)
    lock, holder = FileLock(workspace.results / "run.lock"), workspace.results / "run.holder"
    try:
        lock.acquire(blocking=False)
    except Timeout:
        who = holder.read_text() if holder.exists() else "another process"
        raise InputError(f"{workspace.results} is in use by {who}; wait for it, or give another --out") from None
    try:
        holder.write_text(f"process {os.getpid()} on {socket.gethostname()}")
        for leftover in workspace.results.glob("*/.*.part"):
            leftover.unlink()
        yield Store(workspace.database, create=True)
    finally:
        holder.unlink(missing_ok=True)
        lock.release()


def run_study(study: Study, site: Site, selection: Selection, executor: Executor, console: Console) -> Plan:
    """Compute what is missing. Returns the final plan, whose entries are the matrix's rows."""
    validate(study, site, selection)
    with sole_writer(site.workspace) as store:
        return _Run(Planner(study, site, store, selection), store, executor, console).finish()


class _Run:
    def __init__(self, planner: Planner, store: Store, executor: Executor, console: Console) -> None:
        self.planner, self.store, self.executor, self.console = planner, store, executor, console

    def finish(self) -> Plan:
        plan = self.planner.plan()
        for spec in {job.spec for job in (*plan.train, *plan.examine)}:
            self.planner.site.check_networks(spec)
        self.announce(plan)
        self.save(plan)
        if plan.train:
            self.work("Training", "epochs", plan.train)
            plan = self.save(self.planner.plan())
        if plan.examine:
            self.work("Clean images", "images", plan.examine)
            plan = self.save(self.planner.plan())
        if plan.attack:
            self.work("Attacking", "images", plan.attack)
        return plan

    def announce(self, plan: Plan) -> None:
        if plan.stale:
            names = ", ".join(dict.fromkeys(plan.stale))
            if self.planner.site.keep_stale:
                outcome = "Keeping them; their rows are flagged."
            else:
                outcome = "Training again; the old files stay, and --keep-stale uses them."
            self.console.print(f"The code that trained {names} has changed. {outcome}", markup=False)
        if not (plan.train or plan.examine or plan.attack):
            self.console.print("Nothing to compute: every result is stored.")

    def save(self, plan: Plan) -> Plan:
        """Names are written before the work, so that an interrupted run never shows an outdated row."""
        study = self.planner.study
        self.store.write_matrix(study.name, study.dataset, study.presentation, plan.entries)
        return plan

    def work(self, title: str, unit: str, jobs: Sequence[Job]) -> None:
        columns = (TextColumn(f"{title:12}"), BarColumn(), MofNCompleteColumn(), TextColumn(unit))
        times = (TimeElapsedColumn(), TimeRemainingColumn(), TextColumn("{task.description}", markup=False))
        with Progress(*columns, *times, console=self.console, speed_estimate_period=3600) as progress:
            bar = progress.add_task("", total=sum(job.size for job in jobs))
            shown = set()
            for job, record in self.executor.run(jobs):
                progress.update(bar, description=job.label, advance=self.keep(record))
                if not self.console.is_terminal and job not in shown:  # a log has no live bar
                    shown.add(job)
                    self.console.print(f"{title} {len(shown)}/{len(jobs)}: {job.label}", markup=False)
            progress.update(bar, description="")

    def keep(self, record: records.Record) -> int:
        """Store a record, and say how much work it stands for."""
        if isinstance(record, records.Progress):
            return record.epochs
        self.store.write(record)
        if isinstance(record, records.Failure):
            self.planner.failed[record.id] = record.reason
        return record.stop - record.start if isinstance(record, records.Chunk) else 0
