"""Writing a file so that no reader ever finds half of it, and naming a file by its content."""

import errno
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from uuid import uuid4

from bench.errors import DiskFullError

_LONGEST_HEADER = 100_000_000  # the limit of the safetensors format


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path that becomes `path` once the block has finished."""
    temporary = path.with_name(f".{uuid4().hex}.part")
    with needing_space(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes) -> None:
    """Use this for tensors too: torch's and safetensors' own writers hide a full disk in errors of their own."""
    with replacing(path) as temporary:
        temporary.write_bytes(content)


@contextmanager
def needing_space(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DiskFullError.at(path) from None
        raise


def file_digest(path: Path) -> str:
    return _digest(path, False, _version(path))


def weights_digest(path: Path) -> str:
    """Of a safetensors file without its metadata, which hold times: equal trainings are then one model."""
    return _digest(path, True, _version(path))


def _version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size


@cache
def _digest(path: Path, skip_metadata: bool, _version: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        layout = (
            _layout(file.read(min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER))) if skip_metadata else b""
        )
        return hashlib.file_digest(file, lambda: hashlib.sha256(layout)).hexdigest()


def _layout(header: bytes) -> bytes:
    try:
        return json.dumps(json.loads(header) | {"__metadata__": None}, sort_keys=True).encode()
    except (ValueError, TypeError):  # damaged; loading it will say so
        return header
