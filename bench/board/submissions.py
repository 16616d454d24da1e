"""Reading a stranger's folder: its limits, its hand-written files, and its images."""

import os
import re
import stat
import unicodedata
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.config.document import Table, read_document
from bench.config.fields import field_names, fill
from bench.config.spelling import known_as
from bench.errors import InputError
from bench.workspace import Workspace

MAX_BYTES = 2 * 2**30  # of a folder, with what it would download; and of a file of images, once unpacked
MAX_FILES = 10_000
MAX_CHARACTERS = 300  # of a hand-written value
ENTRY_FILE, CHALLENGE_FILE, CHALLENGE_IMAGES = "entry.yaml", "challenge.yaml", "images.npz"
_REORDERING = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}  # they would reach the text that follows


class RefusedError(Exception):
    """A submission is well formed, and what it claims is not so. The command exits with status 1."""


@dataclass(frozen=True, kw_only=True)
class _HandWritten:
    url: str | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, str | tuple):
                text = printable(value if isinstance(value, str) else ", ".join(value))
                if len(text) > MAX_CHARACTERS:
                    raise ValueError(f"{name} may have at most {MAX_CHARACTERS} characters")
                object.__setattr__(self, name, text)
        if self.url and not is_web_address(self.url):
            raise ValueError("url must start with https:// or http://, and hold no space")


@dataclass(frozen=True, kw_only=True)
class Description(_HandWritten):
    """What the board says about an entry. Nothing checks that it is true."""

    name: str
    authors: str | tuple[str, ...] | None = None
    paper: str | None = None
    venue: str | None = None
    architecture: str | None = None
    extra_data: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.name:
            raise ValueError("name is empty")


@dataclass(frozen=True, kw_only=True)
class Challenge(_HandWritten):
    """Stronger images against an entry, and whom to credit."""

    entry: str  # the name of its folder, beside this one
    protocol: str | None = None  # not needed if the entry has only one
    authors: str | tuple[str, ...]
    attack: str

    def __post_init__(self) -> None:
        super().__post_init__()
        if not is_inside(self.entry) or "/" in self.entry:
            raise ValueError("entry must be the name of a folder beside this one")


def read_hand_written[T](cls: type[T], path: Path) -> T:
    document = read_document(path, path.name)
    keys = {known_as(key, field_names(cls)): key for key in document}  # `Extra data` is extra_data
    if len(keys) < len(document):
        raise document.place.error("a key is given twice, in two spellings; remove one")
    values = {name: document[key] for name, key in keys.items() if document[key] is not None}
    return fill(cls, Table(values, document.place, {name: document.at(key) for name, key in keys.items()}))


def printable(text: str) -> str:
    """On one line, without the characters that steer a terminal or the direction of writing."""
    kept = (
        " " if unicodedata.category(each) in ("Cc", "Cs") else each
        for each in text
        if unicodedata.bidirectional(each) not in _REORDERING
    )
    return " ".join("".join(kept).split())


def is_web_address(text: str) -> bool:
    return bool(re.fullmatch(r"https?://[^\s/]\S*", text, re.IGNORECASE))


def is_inside(name: str) -> bool:
    """Whether this is a relative path, in its plain form, that stays in its folder on every system."""
    return not re.search(r"[\\:\x00-\x1f]", name) and all(part.strip(". ") for part in name.split("/"))


def check_folder(folder: Path, downloads: int = 0) -> None:
    """Refuses links, devices and pipes, and too much. Call it before anything in the folder is opened."""
    total, count, waiting = downloads, 0, [folder]
    while waiting:
        with os.scandir(waiting.pop()) as items:
            for item in items:
                status, count = item.stat(follow_symlinks=False), count + 1
                if stat.S_ISDIR(status.st_mode):
                    waiting.append(Path(item.path))
                elif stat.S_ISREG(status.st_mode):
                    total += status.st_size
                else:
                    raise InputError(f"{item.path} is a link or a special file; a submission holds only plain files")
                check_size(folder, total, count)


def check_size(folder: Path, total: int, count: int) -> None:
    if total > MAX_BYTES or count > MAX_FILES:
        raise InputError(f"{folder} is over the limit of {MAX_BYTES / 2**30:g} GiB and {MAX_FILES:,} files")


def keep_apart(workspace: Workspace, folder: Path) -> None:
    """What submitters can write must not say what a protocol is, nor what has been verified."""
    for option, path in (("--registry", workspace.registry), ("--out", workspace.verdicts)):
        if path and any(each.is_relative_to(folder.resolve()) for each in (path.resolve(), path.parent.resolve())):
            raise InputError(f"{path} lies in {folder}, which submitters write; work elsewhere, or give {option}")


def read_images(path: Path) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """The arrays `index` and `images` of an .npz file. Nothing is unpickled."""
    arrays: dict[str, NDArray[Any]] = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for name in ("index", "images"):
                member = archive.getinfo(f"{name}.npy")
                # Python unpacks the other methods without a bound, whatever size the archive states.
                if member.file_size > MAX_BYTES or member.compress_type > zipfile.ZIP_DEFLATED:
                    raise ValueError(f"{name} may unpack to more than {MAX_BYTES / 2**30:g} GiB")
                with archive.open(member) as file:
                    arrays[name] = np.lib.format.read_array(file, allow_pickle=False)
    except Exception as error:  # parsers raise almost anything on damaged bytes
        raise InputError(f"{path} is not a file from numpy.savez(path, index=..., images=...): {error}") from None
    index, images = arrays.values()
    if index.ndim != 1 or index.dtype.kind not in "iu" or not 0 < len(np.unique(index)) == len(index):
        raise InputError(f"{path}: index must be a vector of whole numbers, each only once")
    if images.ndim != 4 or len(images) != len(index) or not (images.dtype.kind == "f" or images.dtype == np.uint8):
        raise InputError(f"{path}: images must be NCHW, one per index, as floats in [0, 1] or as uint8")
    if images.size * 4 > MAX_BYTES:
        raise InputError(f"{path}: as float32, its images would take more than {MAX_BYTES / 2**30:g} GiB")
    scale = np.float32(255 if images.dtype == np.uint8 else 1)
    return index.astype(np.int64), images.astype(np.float32) / scale
