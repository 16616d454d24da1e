"""Our attacks beside other libraries', on the same model, images and machine: `python -m benchmarks.attacks --help`."""

import functools
import json
import math
import platform
import sys
import traceback
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict, replace
from fractions import Fraction
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click
import pandas as pd
import torch

from benchmarks.arena import OURS, Arena
from benchmarks.cases import CASES, Case, Eps
from benchmarks.peers import PEERS
from defenses.core.network import has_fast_bfloat16

Row = dict[str, Any]

_POINTS_ALLOWED = 0.5  # of robust accuracy above a peer's
_DISTANCE_ALLOWED = 1.02  # times a peer's median
_COLUMNS = [
    "case",
    "eps",
    "n",
    "peer",
    "seconds",
    "our_seconds",
    "ratio",
    "measure",
    "strength",
    "our_strength",
    "as_strong",
]
_COUNT = click.IntRange(min=1)


def _eps(text: str) -> Eps:
    return "half" if text == "half" else float(Fraction(text))


@click.command()
@click.option("--case", "cases", multiple=True, type=click.Choice(list(CASES)), help="Repeatable. Default: all.")
@click.option("--peer", "peers", multiple=True, type=click.Choice(list(PEERS)), help="Repeatable. Default: all.")
@click.option(
    "--weights",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A CIFAR-10 ResNet-20, as safetensors. Default: train a small model on the fashion sample.",
)
@click.option("--data", envvar="BENCH_DATA", default="build/data", type=Path, help="The folder that holds CIFAR-10.")
@click.option("--device", default="cuda" if torch.cuda.is_available() else "cpu", show_default=True)
@click.option("--samples", default=128, type=_COUNT, show_default=True)
@click.option(
    "--limit",
    "limits",
    multiple=True,
    type=(click.Choice(list(PEERS)), _COUNT),
    metavar="PEER N",
    help="Give a slow peer only the first N images. We are measured again on those.",
)
@click.option("--eps", type=_eps, metavar="EPS", help="Such as 8/255, or `half` for one that half the images survive.")
@click.option("--steps", type=click.IntRange(min=10), help="Of each gradient run. Default: 50 for PGD, else 100.")
@click.option("--searches", type=_COUNT, help="Rounds of CW and EAD. Default: 9.")
@click.option("--queries", type=_COUNT, help="Of Square. Default: 5000.")
@click.option("--float32", is_flag=True, help="Keep our attacks from using bfloat16.")
@click.option("--json", "json_file", type=click.Path(dir_okay=False, path_type=Path), help="Rewritten after each row.")
def main(
    cases: tuple[str, ...],
    peers: tuple[str, ...],
    weights: Path | None,
    data: Path,
    device: str,
    samples: int,
    limits: tuple[tuple[str, int], ...],
    float32: bool,
    json_file: Path | None,
    **settings: Any,
) -> None:
    """Compare time and strength. `ratio` is the peer's time over ours; a lower strength figure is a stronger attack.

    Exits with 1 if a peer failed to run. benchmarks/requirements.txt says how to install the peers.
    """
    arena = Arena(weights, data, samples, torch.device(device))
    counts = {peer: min(dict(limits).get(peer, samples), len(arena.x)) for peer in peers or PEERS}
    machine = {
        "device": torch.cuda.get_device_name(arena.device) if arena.device.type == "cuda" else platform.machine(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "bfloat16": has_fast_bfloat16(arena.device) and not float32,
        "model": weights.name if weights else "small, on the fashion sample",
    }
    rows: list[Row] = []
    with patch("attacks.core.tuning.has_fast_bfloat16", return_value=False) if float32 else nullcontext():
        for name in cases or CASES:
            for row in _compare(arena, _configured(arena, CASES[name], settings), counts):
                rows.append({"case": name, **row})
                click.echo(_table(rows[-1:], header=False), err=True)
                if json_file:
                    report = {"command": sys.argv[1:], **machine, "rows": [_finite(row) for row in rows]}
                    json_file.write_text(json.dumps(report, indent=1))
    if not rows:
        raise click.UsageError("none of these peers has any of these cases")
    click.echo(", ".join(f"{key}: {value}" for key, value in machine.items()))
    click.echo(_table(rows))
    sys.exit(any("error" in row for row in rows))


def _configured(arena: Arena, case: Case, settings: dict[str, Any]) -> Case:
    given = {name: value for name, value in settings.items() if value is not None}
    if case.eps is None:
        given.pop("eps", None)
    case = replace(case, **given)
    return replace(case, eps=arena.half_eps(case)) if case.eps == "half" else case


def _compare(arena: Arena, case: Case, counts: dict[str, int]) -> Iterator[Row]:
    our_measurement = functools.cache(lambda count: arena.measure(OURS, case, count))
    for peer, count in counts.items():
        if case.attack not in PEERS[peer].attacks:
            continue
        ours = our_measurement(count)
        row = {
            **asdict(case),
            "n": count,
            "peer": peer,
            "measure": f"median {case.norm}" if case.eps is None else "robust %",
            **{f"our_{name}": value for name, value in asdict(ours).items()},
        }
        try:
            theirs = arena.measure(peer, case, count)
        except Exception as error:  # one broken peer must not cost the rest of a long run
            traceback.print_exc()
            yield {**row, "error": repr(error)}
            continue
        allowed = theirs.strength * _DISTANCE_ALLOWED if case.eps is None else theirs.strength + _POINTS_ALLOWED
        yield {**row, **asdict(theirs), "ratio": theirs.seconds / ours.seconds, "as_strong": ours.strength <= allowed}


def _table(rows: list[Row], header: bool = True) -> str:
    frame = pd.DataFrame(rows).reindex(columns=_COLUMNS).astype({"eps": float})
    return frame.to_string(index=False, header=header, na_rep="-", float_format="{:.4g}".format)


def _finite(row: Row) -> Row:
    """JSON has no infinity, which is the median distance of an attack that mostly fails."""
    return {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()}


if __name__ == "__main__":
    main()
