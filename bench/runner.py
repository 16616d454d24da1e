"""A run: plan, train, examine, attack, and store what comes back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from bench.errors import InputError
from bench.execution.executor import Executor
from bench.jobs.base import PLUGIN_ERRORS, Job, explain
from bench.meanings import meanings_of
from bench.models.site import Site
from bench.planner import Plan, Planner
from bench.registry.document import Place
from bench.registry.study import Study
from bench.selection import Selection
from bench.store import records
from bench.store.database import Store
from bench.writer import sole_writer


def validate(study: Study, site: Site, selection: Selection) -> None:
    """Everything that can be refused before any work."""
    selection.check(study)
    for subject in study.subjects:
        with _blaming(subject.spec.dataset.entry.place):
            site.dataset(subject.spec)
        with _blaming(subject.spec.defense.entry.place):
            site.validate(subject.spec)


@contextmanager
def _blaming(place: Place) -> Iterator[None]:
    """Whatever a plugin raises here is its entry's fault."""
    try:
        yield
    except (InputError, OSError):
        raise
    except PLUGIN_ERRORS as error:
        raise place.error(explain(error)) from error


def run_study(study: Study, site: Site, selection: Selection, executor: Executor, console: Console) -> Plan:
    """Compute what is missing. Returns the final plan, whose entries are the matrix's rows."""
    validate(study, site, selection)
    with sole_writer(site.workspace) as store:
        return _Run(Planner(study, site, store, selection), store, executor, console).finish()


class _Run:
    def __init__(self, planner: Planner, store: Store, executor: Executor, console: Console) -> None:
        self.planner, self.store, self.executor, self.console = planner, store, executor, console
        self.meanings = meanings_of(planner.study, planner.site)

    def finish(self) -> Plan:
        plan = self.planner.plan()
        for spec in dict.fromkeys(job.spec for job in (*plan.train, *plan.examine, *plan.attack)):
            with _blaming(spec.defense.entry.place):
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
        if not (plan.train or plan.examine or plan.attack or any(each.status == "failed" for each in plan.entries)):
            self.console.print("Nothing to compute: every result is stored.")

    def save(self, plan: Plan) -> Plan:
        """Names are written before the work, so that an interrupted run never shows an outdated row."""
        study = self.planner.study
        self.store.write_matrix(study.name, study.dataset, study.presentation, plan.entries, self.meanings)
        return plan

    def work(self, title: str, unit: str, jobs: Sequence[Job]) -> None:
        jobs = [replace(job, inputs=job.read_inputs(self.planner.site)) for job in jobs]
        columns = (TextColumn(f"{title:12}"), BarColumn(), MofNCompleteColumn(), TextColumn(unit))
        times = (TimeElapsedColumn(), TimeRemainingColumn(), TextColumn("{task.description}", markup=False))
        with Progress(*columns, *times, console=self.console, speed_estimate_period=3600) as progress:
            bar = progress.add_task("", total=sum(job.size for job in jobs))
            left: dict[Job, Job | None] = {}
            for job, record in self.executor.run(jobs):
                self.keep(record)
                if not self.console.is_terminal and job not in left:  # a log has no live bar
                    self.console.print(f"{title} {len(left) + 1}/{len(jobs)}: {job.label}", markup=False)
                before = left.get(job, job)
                after = left[job] = before and before.after(record)
                progress.update(bar, description=job.label, advance=_size(before) - _size(after))
            progress.update(bar, description="")

    def keep(self, record: records.Record) -> None:
        if not isinstance(record, records.Progress):
            self.store.write(record)
        if isinstance(record, records.Failure):
            self.planner.failed[record.id] = record.reason


def _size(job: Job | None) -> int:
    return job.size if job else 0
