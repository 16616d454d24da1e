"""`bench run`, `bench plan` and `bench merge`."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import click

from bench.cli.options import with_selection, with_slurm, with_workspace
from bench.workspace import Workspace

CELL_FAILED = 1


@contextmanager
def _importing() -> Iterator[None]:
    """Spares the collector its walks through the libraries' objects, which slow an idle run."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@click.command()
@with_selection
@click.option("--workers", type=click.IntRange(min=1), help="Worker processes. [default: one per device]")
@click.option(
    "--time-limit", type=float, metavar="SECONDS", help="Fail a job that spends longer on one epoch or chunk."
)
@click.option("--in-process", is_flag=True, help="Start no process for a lone worker, so that a debugger can stop it.")
@click.option("--strict", is_flag=True, help="Exit with status 1 if a worst case is in doubt.")
@click.option("--save-adversarial", is_flag=True, help="Keep the strongest image for each test image, in float32.")
@with_slurm
@with_workspace
def run(strict: bool, in_process: bool, **options: Any) -> None:
    """Train what is missing, attack, store, and write the report. A rerun resumes."""
    is_fresh = "torch" not in sys.modules
    with _importing():
        from rich.console import Console

        import bench.runner.run  # noqa: F401
        from bench.api.matrices import Request
        from bench.cli.terminal import print_failures, print_leaderboard
        from bench.report import write_report
        from bench.runner.executors.workers import forking_early
        from bench.scoring.rows import FAILED
        from bench.scoring.table import Results
        from bench.store.database import Store

    request, log = Request(**options, isolated=not in_process), Console(stderr=True)
    with forking_early() if is_fresh and not (in_process or request.slurm) else nullcontext():
        name, plan = request.run(log)
    results = Results.read(Store(request.workspace.database), name)
    print_leaderboard(results)
    click.echo(f"Report: {write_report(request.workspace, name)}")
    failed = [row for row in results.rows if row.status == FAILED and row.entry.unit in plan.selected]
    print_failures(failed, log)
    flagged = [row for row in results.rows if strict and row.is_in_doubt]
    if flagged:
        log.print(f"--strict: {len(flagged)} worst cases are flagged.")
    if failed or flagged:
        sys.exit(CELL_FAILED)


@click.command()
@with_selection
@with_workspace
def plan(**options: Any) -> None:
    """Show what would run, what is stored, what does not apply, and roughly how long it would take."""
    with _importing():
        from bench.api.matrices import Request
        from bench.cli.forecast import print_forecast

    print_forecast(Request(**options).forecast())


@click.command()
@click.argument("sources", nargs=-1, required=True, type=click.Path(exists=True, resolve_path=True, path_type=Path))
@with_workspace
def merge(sources: tuple[Path, ...], workspace: Workspace) -> None:
    """Fold in results and checkpoints from other machines. A source is an --out folder, or a results.sqlite."""
    from bench.store.merge_folders import merge_from

    for source in sources:
        for line in merge_from(source, workspace):
            click.echo(line)
