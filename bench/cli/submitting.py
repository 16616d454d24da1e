"""`bench pack`, `bench rejudge` and `bench board`."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from bench.cli.options import matrix_option, settings_option, with_workspace
from bench.errors import InputError
from bench.workspace import Workspace

REFUSED = 1
_FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)
_device = click.option("--device", help="cpu, cuda or cuda:1. [default: the GPU, if any]")
_sample = click.option(
    "--sample", type=click.IntRange(min=1), default=100, show_default=True, help="Claimed survivors to attack afresh."
)


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@matrix_option("quick", "The matrix. [default: quick]")
@click.option("--defense", required=True, metavar="NAME", help="The defense to pack.")
@click.option("--protocol", multiple=True, metavar="NAME", help="May be repeated. [default: the matrix's]")
@click.option("--threat", multiple=True, metavar="NAME", help="Without a protocol, only this threat. May be repeated.")
@click.option("--samples", type=click.IntRange(min=1), help="Without a protocol, the number of test images.")
@click.option("--seed", type=int, help="[default: the matrix's first]")
@click.option("--weights-url", multiple=True, metavar="URL", help="Where the weights are served; one per member.")
@click.option("--no-data", is_flag=True, help="Leave out a data set of your own; others must then have it.")
@settings_option()
@_device
@click.option("--workers", type=click.IntRange(min=1), help="Worker processes. [default: one per device]")
@with_workspace
def pack(
    folder: Path,
    defense: str,
    protocol: tuple[str, ...],
    seed: int | None,
    weights_url: tuple[str, ...],
    no_data: bool,
    settings: dict[str, object],
    **options: Any,
) -> None:
    """Write a result to FOLDER with all that others need to check it. It attacks what lacks saved images."""
    from rich.console import Console

    from bench.api.matrices import Request
    from bench.board.pack import Packing
    from bench.scoring.flags import PREVENT_RANK

    request = Request(**options, settings=settings | ({"matrix.protocol": protocol} if protocol else {}))
    log = Console(stderr=True)
    with _exiting_on_refusal():
        bundle = Packing(
            request=request,
            defense=defense,
            folder=folder,
            seed=seed,
            weights_urls=weights_url,
            with_data=not no_data,
            console=log,
        ).run()
    for name, file in bundle.manifest.files.items():
        click.echo(f"{file.bytes:>14,}  {name}" + (f", at {file.url}" if file.url else ""))
    for result in bundle.manifest.results:
        outcomes = bundle.outcomes[result.protocol.name]
        count, rank = len(outcomes.index), ", which prevent a rank" if PREVENT_RANK.intersection(result.flags) else ""
        click.echo(
            f"{result.protocol.name}: clean {sum(outcomes.clean) / outcomes.trials / count:.1%}, "
            f"robust {outcomes.robust.mean():.1%}, on {count:,} images."
            + (f" Flags{rank}: {', '.join(result.flags)}." if result.flags else "")
        )
    click.echo(f"Packed into {folder}. Describe it in {folder / 'entry.yaml'}.")


@click.command()
@click.argument("folder", type=_FOLDER)
@click.option("--trust-code", is_flag=True, help="Run the bundle's code, with your rights, and fetch its weights.")
@click.option("--trust-attack", is_flag=True, help="Believe that a challenge kept to a threat that is not white-box.")
@_sample
@_device
@with_workspace
def rejudge(
    folder: Path, trust_code: bool, trust_attack: bool, sample: int, device: str | None, workspace: Workspace
) -> None:
    """Check the bundle or challenge in FOLDER, and record the verdict. Exits with 0 only if it is confirmed."""
    from rich.console import Console

    from bench.board.bundle import Bundle
    from bench.board.challenges import Challenged, is_challenge, read_challenge
    from bench.board.rejudge import Rejudging
    from bench.board.submissions import RefusedError, keep_apart
    from bench.config.catalog import Registry
    from bench.runner.executors.executor import parse_devices

    with _exiting_on_refusal():
        challenge = read_challenge(folder) if is_challenge(folder) else None
        entry = folder.parent / challenge.entry if challenge else folder
        for each in (folder, entry):
            keep_apart(workspace, each)
        bundle = Bundle.read(entry, Registry(workspace.registry))
        challenged = Challenged(folder, challenge, bundle) if challenge else None
        names = [challenged.protocol.name] if challenged else list(bundle.outcomes)
        if bundle.manifest.secret_key:
            raise InputError("its key is secret, so the bundle holds no weights and no images, and cannot be checked")
        if not trust_code:
            raise InputError(
                f"nothing was run, and nothing is confirmed. The files match their hashes, but {', '.join(names)} can "
                "be checked only by running the bundle's code, which can do all that you can. "
                f"Read {entry / 'model'}, or use a machine that holds nothing of value, and add --trust-code"
            )
        where = parse_devices(device)[0]
        if challenged:
            verdict = challenged.rejudge(workspace, where, trust_attack)
        else:
            verdict = Rejudging(bundle, workspace, where, sample, Console(stderr=True)).run()
        if verdict.refusal:
            raise RefusedError(verdict.refusal)
    for name, measured in verdict.results.items():
        robust = measured.lowered_by(measured.fresh).robust.mean()
        click.echo(f"{name}: clean {measured.clean_rates.mean():.1%}, robust {robust:.1%}.")
    click.echo(f"Confirmed. The verdict is in {workspace.verdicts}.")


@click.command()
@click.argument("folder", type=_FOLDER, required=False)
@click.option("--matrix", "matrices", multiple=True, metavar="NAME", help="Add its stored rows. May be repeated.")
@click.option("--title", default="Leaderboard", show_default=True)
@click.option("--trust-code", is_flag=True, help="First rejudge all that has no verdict, which runs its code.")
@_sample
@_device
@with_workspace
def board(
    folder: Path | None,
    matrices: tuple[str, ...],
    title: str,
    trust_code: bool,
    sample: int,
    device: str | None,
    workspace: Workspace,
) -> None:
    """Build a static site from the bundles and challenges in FOLDER, and from your own runs.

    Without FOLDER or --matrix it reads `entries`. Exits with 1 if it had to leave a submission out.
    """
    from bench.board.site import write_site
    from bench.board.standings import Standings

    if not folder and not matrices:
        folder = Path("entries").resolve()
    standings = Standings(folder, matrices, workspace)
    if trust_code and standings.unjudged:
        options: dict[str, object] = {"out": workspace.out, "data": workspace.data, "registry": workspace.registry}
        options |= {"sample": sample, "device": device}
        given = [f"--{name}={value}" for name, value in options.items() if value]
        for path in standings.unjudged:  # a process each, so that what one model does to torch cannot reach the next
            subprocess.run([sys.executable, "-Pm", "bench", "rejudge", "--trust-code", *given, path], check=False)
        standings = Standings(folder, matrices, workspace)
    click.echo(write_site(standings, title, workspace.reports / "leaderboard"))
    if standings.unjudged:
        names = ", ".join(repr(path.name) for path in standings.unjudged)
        click.echo(f"Not checked, since {workspace.verdicts} has no verdict on them: {names}.", err=True)
    for name, reason in standings.refused.items():
        click.echo(f"Refused {name}: {reason}", err=True)
    sys.exit(REFUSED if standings.refused else 0)


@contextmanager
def _exiting_on_refusal() -> Iterator[None]:
    from bench.board.submissions import RefusedError

    try:
        yield
    except RefusedError as refusal:
        click.echo(f"Refused: {refusal}", err=True)
        sys.exit(REFUSED)
