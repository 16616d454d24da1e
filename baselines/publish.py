"""Publishes a run of `cifar10-cpu` as the repository's baselines. It needs CIFAR-10."""

import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from bench.store.connection import copy_database
from bench.store.database import Store
from bench.workspace import Workspace

MATRIX = "cifar10-cpu"
HERE = Path(__file__).resolve().parent


def publish(sources: tuple[Path, ...], defenses: tuple[str, ...], work: Workspace) -> None:
    def bench(*arguments: str | Path) -> bytes:
        """In a folder without a registry, so that the results name no file of this machine."""
        return subprocess.check_output([sys.executable, "-m", "bench", *arguments], cwd=work.out)

    bench("merge", *sources)
    bench("run", "--matrix", MATRIX, *(f"--defense={name}" for name in defenses))  # computes whatever is missing
    bench("board", "--matrix", MATRIX, "--title", "Defenses on CIFAR-10")
    shutil.copytree(work.reports / "leaderboard", HERE.parent / "reports/leaderboard", dirs_exist_ok=True)
    shutil.copy(work.reports / f"{MATRIX}.html", HERE.parent / "reports")
    (HERE.parent / "results" / f"{MATRIX}.csv").write_bytes(bench("export", "--matrix", MATRIX))

    store, weights = Store(work.database), HERE / work.checkpoints.name
    shutil.rmtree(weights, ignore_errors=True)
    weights.mkdir()
    models = store.models()
    for model in {entry.model for entry in store.matrix(MATRIX).entries if entry.model}:  # and so no substitute
        for name in models[model].provenance.checkpoints:
            shutil.copyfile(work.checkpoints / name, weights / name)
    copy_database(work.database, HERE / work.database.name)


@click.command()
@click.argument("sources", nargs=-1, required=True, type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--defense", "defenses", multiple=True, help="Finish only these. [default: all]")
def main(sources: tuple[Path, ...], defenses: tuple[str, ...]) -> None:
    """Replace the baselines' results and weights, the site, the report and the export with the runs in SOURCES."""
    with TemporaryDirectory() as folder:
        publish(sources, defenses, Workspace.at(folder))


if __name__ == "__main__":
    main()
