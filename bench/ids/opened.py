"""The files that a user's code opens while it runs, such as weights or a module loaded through `importlib`.

They are known only once the code has run, and by then its results have an address. So each file is noted with the
content that it had at first, and enters the address only while it differs from that.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, wraps
from importlib.util import source_from_cache
from pathlib import Path
from types import FrameType
from typing import Any

import safetensors.numpy
import safetensors.torch
import torch

from bench.config import imports, sources
from bench.files import file_digest, write_whole
from bench.ids.code import code_digest, owner
from bench.ids.content import digest

_SYSTEM = ("/dev/", "/etc/", "/proc/", "/sys/")
_LOADERS = (imports.__file__, sources.__file__, __file__)
_recordings: list[set[tuple[str, str]]] = []  # of a source file and what it opened


@contextmanager
def noting_opened_files(folder: Path) -> Iterator[Callable[[], None]]:
    """Notes them in `folder` at the end, and whenever the function that it gives is called."""
    _install_hook()
    opened, started = set[tuple[str, str]](), time.time_ns()

    def save() -> None:
        while opened:
            with suppress(FileNotFoundError):
                source, path = opened.pop()
                _note(folder, Path(source), Path(path), started)

    _recordings.append(opened)
    try:
        yield save
    finally:
        _recordings.pop()
        save()


def opened_files(folder: Path, code: list[Path]) -> dict[Path, str | None]:
    """The other files that this code is known to open, each with its digest if that has changed."""
    found: dict[Path, str | None] = {}
    waiting = list(code)
    while waiting:
        source = waiting.pop()
        for note in sorted(folder.glob(f"{_source_name(source)}-*.json")):
            with suppress(ValueError):  # a damaged note is written again when the file is next opened
                name, first, *absolute = json.loads(note.read_bytes())
                # When a project moves, a file either moves with it or stays where it was.
                places = (Path(os.path.normpath(source.parent / each)) for each in (name, *absolute))
                if (path := next(filter(Path.is_file, places), None)) and path not in code:
                    waiting += [path] * (path.suffix == ".py" and path not in found)
                    found[path] = found.get(path) if _content(path) == first else digest(path.name, _content(path))
    return found


def _note(folder: Path, source: Path, path: Path, started: int) -> None:
    if path.parent.name == "__pycache__" and path.suffix == ".pyc":
        path = Path(source_from_cache(str(path)))
    # What has been written since the start is the code's own output, such as a temporary file or a counter.
    if owner(str(path)) == "user" and not started <= path.stat().st_mtime_ns <= time.time_ns():
        name = os.path.relpath(path, source.parent)
        if not (note := folder / f"{_source_name(source)}-{digest(name)}.json").exists():
            write_whole(note, json.dumps([name, _content(path), str(path)]).encode())


def _source_name(source: Path) -> str:
    return code_digest(sources.read(source))[:32]


def _content(path: Path) -> str:
    return code_digest(sources.read(path)) if path.suffix == ".py" else file_digest(path)


@cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not _recordings or isinstance(arguments[0], int) or arguments[2] & os.O_WRONLY:
        return
    frame: FrameType | None = sys._getframe(1)
    # Libraries open files on their callers' behalf, and so does our loader of users' modules.
    while frame and (owner(file := frame.f_code.co_filename) == "library" or file in _LOADERS):
        frame = frame.f_back
    path = str(Path(os.fsdecode(arguments[0])).absolute())
    if frame and owner(file) == "user" and not path.startswith(_SYSTEM):
        _recordings[-1].add((file, path))


def _report_reads(module: object, name: str, parameter: str) -> None:
    """For a reader that opens its file in compiled code, where Python raises no audit event."""
    read = getattr(module, name)

    @wraps(read, updated=())
    def reporting(*arguments: Any, **keywords: Any) -> Any:
        if isinstance(file := arguments[0] if arguments else keywords.get(parameter), str | os.PathLike):
            _on_event("open", (file, "rb", os.O_RDONLY))
        return read(*arguments, **keywords)

    setattr(module, name, reporting)


# On import, so that it comes before a plugin's `from safetensors import safe_open`.
for _module in (safetensors, safetensors.numpy, safetensors.torch):
    _report_reads(_module, "safe_open", "filename")
_report_reads(torch.export, "load", "f")
