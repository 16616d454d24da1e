"""Runs the benchmarks: `python -m benchmarks --help`."""

import json
import math
import platform
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import pandas as pd
import torch
from pydantic import TypeAdapter, ValidationError

from bench.api.matrices import plain_float32
from bench.defenses.core.memory import keep_freed_memory
from bench.defenses.core.speedups import has_fast_bfloat16, is_plain_float32
from benchmarks.clock import OutOfTime, capped
from benchmarks.rig import Cases, Rig, Row
from benchmarks.sizes import PRESETS, Sizes

PARTS = ("attacks", "auto", "keys", "training", "utilization", "matrix", "pretrained", "transforms", "survey")
_SECONDS = click.FloatRange(min=0, min_open=True)


@click.command(context_settings={"show_default": True, "max_content_width": 110})
@click.argument("patterns", nargs=-1)
@click.option("--skip", multiple=True, metavar="PATTERN", help="Leave these cases out. May be repeated.")
@click.option("--list", "only_list", is_flag=True, help="Name the cases, and run none.")
@click.option("--size", type=click.Choice(list(PRESETS)), default="short", help="See benchmarks/sizes.py.")
@click.option("--set", "settings", multiple=True, metavar="NAME=VALUE", help="Change a size, as in case_seconds=60.")
@click.option("--seconds", type=_SECONDS, help="Stop after this long, and list what was not reached.")
@click.option("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
@click.option("--float32", is_flag=True, help="Run our code in plain float32, with no speed-up.")
@click.option(
    "--weights",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder with standard.safetensors and fast-at.safetensors, two CIFAR-10 ResNet-20s that bench trained. "
    "Without it, small models are trained on the fashion sample.",
)
@click.option("--data", envvar="BENCH_DATA", default="build/data", type=Path, help="The folder that holds CIFAR-10.")
@click.option("--json", "json_file", type=click.Path(dir_okay=False, path_type=Path), help="Rewritten after each case.")
def main(
    patterns: tuple[str, ...],
    skip: tuple[str, ...],
    only_list: bool,
    size: str,
    settings: tuple[str, ...],
    seconds: float | None,
    device: torch.device,
    float32: bool,
    weights: Path | None,
    data: Path,
    json_file: Path | None,
) -> None:
    """Time the cases that PATTERNS name, in that order, such as `keys` or 'attacks/pgd*/art'. By default, all.

    The parts are attacks, auto, keys, training, utilization, matrix, pretrained, transforms and survey. `ratio` is a
    peer's time over ours, and shares are percentages. Exits with 1 if a case failed. benchmarks/requirements.txt says
    how to install the peers.
    """
    deadline, sizes = time.perf_counter() + (seconds or math.inf), _sizes(PRESETS[size][device.type], settings)
    keep_freed_memory()  # for the peers too, whichever runs first
    with TemporaryDirectory() as scratch, plain_float32(float32):
        rig = Rig(device=device, sizes=sizes, weights=weights, data_folder=data, scratch=Path(scratch))
        cases = _select(rig, patterns or PARTS, skip)
        if only_list:
            click.echo("\n".join(cases))
            return
        machine, rows = _machine(rig), list[Row]()
        for name, case in cases.items():
            if (left := deadline - time.perf_counter()) <= 0:
                break
            rows.append({"case": name, **_attempt(case, min(left, sizes.case_seconds))})
            click.echo(_table(rows[-1:]).splitlines()[-1], err=True)
            if json_file:
                report = {"command": sys.argv[1:], **machine, "sizes": asdict(sizes), "rows": list(map(_finite, rows))}
                json_file.write_text(json.dumps(report | {"not_reached": list(cases)[len(rows) :]}, indent=1))
    click.echo(", ".join(f"{key}: {value}" for key, value in machine.items()))
    for part in dict.fromkeys(_part(row["case"]) for row in rows):
        click.echo("\n" + _table([row for row in rows if _part(row["case"]) == part]))
    if missed := list(cases)[len(rows) :]:
        click.echo(f"\nNot reached: {len(missed)} cases, from {missed[0]} on")
    sys.exit(any("error" in row for row in rows))


def _sizes(preset: Sizes, settings: tuple[str, ...]) -> Sizes:
    values, changes = asdict(preset), {name: value for name, _, value in (text.partition("=") for text in settings)}
    if unknown := changes.keys() - values.keys():
        raise click.UsageError(f"unknown size {min(unknown)}; use one of {', '.join(values)}")
    try:
        return TypeAdapter(Sizes).validate_python(values | changes)
    except ValidationError as error:
        raise click.UsageError(str(error)) from None


def _select(rig: Rig, patterns: tuple[str, ...], skip: tuple[str, ...]) -> Cases:
    parts = [part for part in PARTS if any(fnmatchcase(part, _part(pattern)) for pattern in patterns)]
    known = {
        f"{part}/{name}": case
        for part in parts
        for name, case in import_module(f"benchmarks.{part}").cases(rig).items()
    }
    chosen: Cases = {}
    for pattern in patterns:
        if not (found := {name: case for name, case in known.items() if _matches(name, pattern)}):
            raise click.UsageError(f"no case matches '{pattern}'; --list names them")
        chosen |= found
    return {name: case for name, case in chosen.items() if not any(_matches(name, pattern) for pattern in skip)}


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*")


def _part(name: str) -> str:
    return name.partition("/")[0]


def _attempt(case: Callable[[], Row], seconds: float) -> Row:
    started = time.perf_counter()
    try:
        with capped(seconds):
            row = case()
    except OutOfTime:
        row = {"error": f"unfinished after {seconds:.3g} s"}
    except Exception as error:  # one broken case must not cost the rest of a long run
        traceback.print_exc()
        row = {"error": repr(error)}
    return row | {"spent": time.perf_counter() - started}


def _machine(rig: Rig) -> Row:
    return {
        "device": torch.cuda.get_device_name(rig.device) if rig.device.type == "cuda" else platform.machine(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "bfloat16": has_fast_bfloat16(rig.device) and not is_plain_float32(),
        "model": f"{rig.architecture} on {rig.dataset_name}",
    }


def _table(rows: list[Row]) -> str:
    """Of rows from one part."""
    columns = ["case", *import_module(f"benchmarks.{_part(rows[0]['case'])}").COLUMNS, "spent", "error"]
    frame = pd.DataFrame(map(_finite, rows)).reindex(columns=columns).dropna(axis=1, how="all")
    return frame.to_string(index=False, na_rep="-", float_format="{:.4g}".format)


def _finite(row: Row) -> Row:
    """JSON has no infinity, which is the median distance of an attack that mostly fails."""
    return {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()}


if __name__ == "__main__":
    main()
