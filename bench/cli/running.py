"""`bench run` and `bench plan`."""

import sys
from typing import Any

import click

from bench.cli.options import with_selection, with_workspace

CELL_FAILED = 1


@click.command()
@with_selection
@click.option("--workers", type=click.IntRange(min=1), help="Worker processes. [default: one per device]")
@click.option(
    "--time-limit", type=float, metavar="SECONDS", help="Fail a job that spends longer on one epoch or chunk."
)
@click.option("--strict", is_flag=True, help="Exit with status 1 if a ranked number is flagged.")
@with_workspace
def run(strict: bool, **options: Any) -> None:
    """Train what is missing, attack, store, and write the report. A rerun resumes."""
    from rich.console import Console

    from bench.api import Request
    from bench.cli.terminal import print_failures, print_leaderboard
    from bench.report import write_report
    from bench.scoring.rows import FAILED
    from bench.scoring.table import Results
    from bench.store.database import Store

    request, log = Request(**options), Console(stderr=True)
    plan = request.run(log)
    results = Results.read(Store(request.workspace.database), request.matrix)
    print_leaderboard(results)
    click.echo(f"Report: {write_report(request.workspace, request.matrix)}")
    failed = [row for row in results.rows if row.status == FAILED and row.entry.key in plan.selected]
    print_failures(failed, log)
    flagged = [row for row in results.rows if strict and row.ranked and row.flags]
    if flagged:
        log.print(f"--strict: {len(flagged)} ranked numbers are flagged.")
    if failed or flagged:
        sys.exit(CELL_FAILED)


@click.command()
@with_selection
@with_workspace
def plan(**options: Any) -> None:
    """Show what would run, what is stored, what does not apply, and roughly how long it would take."""
    from bench.api import Request
    from bench.cli.terminal import print_forecast

    print_forecast(Request(**options).forecast())
