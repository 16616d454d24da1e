"""Checks and hashes image files. A group of files is read again only when one of them has changed."""

import hashlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_cache_path
from rich.console import Console
from rich.progress import track

from bench.datasets.decoding import checked_size
from bench.errors import InputError

THREADS = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 16)
SETTLING_SECONDS = 2  # a file this fresh could be edited again within one tick of its file system's clock
NAMED_FAULTS = 10


class Survey(NamedTuple):
    digest: str
    sizes: list[list[int]]  # up to two distinct heights and widths: enough to tell whether all are alike


def survey(groups: list[list[str]]) -> list[Survey]:
    """Raises InputError, naming the files that cannot be read."""
    notes = [_note_path(paths) for paths in groups]
    found = [_recall(note) for note in notes]
    unread = [index for index, result in enumerate(found) if result is None]
    faults: list[str] = []
    console = Console(stderr=True)
    quiet = not (unread and console.is_terminal)
    with ThreadPoolExecutor(THREADS) as pool:
        for index in track(unread, "Checking images", console=console, transient=True, disable=quiet):
            results = list(pool.map(_examine, groups[index]))
            faults += [result for result in results if isinstance(result, str)]
            sound = [result for result in results if not isinstance(result, str)]
            if len(sound) == len(results):
                digest = hashlib.sha256(b"".join(digest for digest, _ in sound)).hexdigest()
                found[index] = Survey(digest, [list(size) for size in sorted({size for _, size in sound})[:2]])
                _remember(notes[index], found[index])
    if faults:
        more = [f"and {len(faults) - NAMED_FAULTS} more"] if len(faults) > NAMED_FAULTS else []
        raise InputError("\n".join(faults[:NAMED_FAULTS] + more))
    return [result for result in found if result]


def _examine(path: str) -> tuple[bytes, tuple[int, int]] | str:
    """The file's hash and size, or what is wrong with it."""
    try:
        size = checked_size(path)
    except InputError as error:
        return str(error)
    return hashlib.sha256(Path(path).read_bytes()).digest(), size


def _note_path(paths: list[str]) -> Path | None:
    """Where the survey of the files as they now stand is kept: with the user, since data are often read-only."""
    try:
        stats = list(map(os.stat, paths))
    except OSError:  # such as a broken link, which the survey goes on to name
        return None
    if not stats or time.time() - max(stat.st_ctime for stat in stats) < SETTLING_SECONDS:
        return None
    # The change time catches an edit that restores the modification time. A move keeps all four.
    state = repr([(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats])
    return user_cache_path("defense-bench") / "surveys" / f"{hashlib.sha256(state.encode()).hexdigest()}.json"


def _recall(note: Path | None) -> Survey | None:
    try:
        return Survey(*json.loads(note.read_bytes())) if note else None
    except (OSError, ValueError):  # absent or half written
        return None


def _remember(note: Path | None, result: Survey | None) -> None:
    if note:
        with suppress(OSError):  # a full or read-only cache costs only time
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(json.dumps(result), encoding="utf-8")
