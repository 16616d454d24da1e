"""A bundle's format, and all that can be checked of one without running it.

bundle.json                 the protocols, and the size and hash of every file below
entry.yaml                  what the submitter writes by hand
model/registry.yaml         the defense's entry, beside its code and weights
outcomes/PROTOCOL.json      per image
adversarial/PROTOCOL.npz
"""

import hashlib
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.request import urlopen

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from bench.board.submissions import (
    ENTRY_FILE,
    MAX_CHARACTERS,
    Description,
    RefusedError,
    check_folder,
    is_inside,
    is_web_address,
    printable,
    read_hand_written,
)
from bench.config.catalog import Registry
from bench.config.document import Place, Table, read_document
from bench.config.matrix import COMMAND_LINE
from bench.config.protocols import Protocol, read_protocol
from bench.errors import InputError
from bench.files import file_digest
from bench.runner.judge import FRESH_DRAWS
from bench.scoring.flags import FLAGS
from bench.scoring.outcomes import Rates

MANIFEST, MODEL_FOLDER = "bundle.json", "model"
MODEL_FILE = f"{MODEL_FOLDER}/registry.yaml"
MAX_JSON_BYTES = 10_000_000
_LEAVES = re.compile(r"^\s*([/\\~]|[A-Za-z]:[/\\])|(^|[/\\])\.\.([/\\]|$)")

Text = Annotated[str, Field(max_length=MAX_CHARACTERS), AfterValidator(printable)]
Count = Annotated[int, Field(ge=0, lt=2**63)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, frozen=True)


class File(Strict):
    bytes: Count
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    url: Annotated[str, Field(max_length=2000)] | None = None  # where it is, if the folder does not hold it


class Result(Strict):
    protocol: Protocol
    flags: tuple[str, ...]


class Outcomes(Strict):
    """For each image of a protocol, counts out of `trials`."""

    trials: int
    index: list[Count]
    labels: list[Count]
    clean: list[int]  # the source image is classified correctly
    attacked: list[int]  # the adversarial image is classified correctly, or rejected

    @property
    def robust(self) -> Rates:
        return np.asarray(np.minimum(self.clean, self.attacked) / self.trials)


class Manifest(Strict):
    format: Literal[1] = 1
    seed: Count
    secret_key: bool  # if so, it holds neither weights nor images
    versions: dict[Text, Text]
    results: tuple[Result, ...] = Field(min_length=1, max_length=100)
    files: dict[str, File]

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, file in self.files.items():
            if not is_inside(name):
                raise ValueError(f"the path {name!r} could leave the bundle")
            if file.url is not None and not (is_web_address(file.url) and name.startswith(f"{MODEL_FOLDER}/")):
                raise ValueError(f"{name!r}: only weights may have a url, which starts with https:// or http://")
        protocols = [result.protocol for result in self.results]
        if len({each.name for each in protocols}) < len(protocols) or not all(each.sha256 for each in protocols):
            raise ValueError("each protocol must occur once, and with the sha256 of its images")
        for flag in {flag for result in self.results for flag in result.flags} - FLAGS.keys():
            raise ValueError(f"unknown flag {flag!r}; a later version of defense-bench may know it")
        images = [] if self.secret_key else map(images_file, protocols)
        for name in (MODEL_FILE, *map(outcomes_file, protocols), *images):
            if name not in self.files or self.files[name].url:
                raise ValueError(f"{name} must be in the folder, and among its files")
        return self


def outcomes_file(protocol: Protocol) -> str:
    return f"outcomes/{protocol.name}.json"


def images_file(protocol: Protocol) -> str:
    return f"adversarial/{protocol.name}.npz"


def read_json[S: Strict](cls: type[S], path: Path) -> S:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path} may hold at most {MAX_JSON_BYTES:,} bytes")
    try:
        return cls.model_validate_json(path.read_bytes())
    except ValidationError as error:
        problem = error.errors()[0]
        where = f"{'.'.join(map(str, problem['loc']))}: " if problem["loc"] else ""
        raise InputError(f"{path}: {printable(where + problem['msg'].removeprefix('Value error, '))[:500]}") from None


@dataclass(frozen=True)
class Bundle:
    folder: Path
    digest: str  # of all but the description, which may be edited without a new verdict
    manifest: Manifest
    description: Description
    outcomes: dict[str, Outcomes]  # as claimed, by the protocol's name
    known: frozenset[str]  # the names of its protocols that the reader's own registry defines

    @classmethod
    def read(cls, folder: Path, registry: Registry) -> "Bundle":
        """Raises InputError for what is no bundle, and RefusedError for one that cannot be right."""
        check_folder(folder)
        if not (folder / MANIFEST).is_file():
            raise InputError(f"{folder} holds no {MANIFEST}; `bench pack` writes a bundle")
        manifest = read_json(Manifest, folder / MANIFEST)
        absent = {name: file for name, file in manifest.files.items() if not (folder / name).is_file()}
        check_folder(folder, sum(file.bytes for file in absent.values()))
        for name, file in manifest.files.items():
            if name not in absent or not file.url:
                _compare(folder / name, file, name)
        for place, text in _texts(read_document(folder / MODEL_FILE), Place(folder / MODEL_FILE)):
            if _LEAVES.search(text):
                raise place.error(f"the path {text[:200]!r} could leave the bundle")
        protocols = [result.protocol for result in manifest.results]
        return cls(
            folder=folder,
            digest=file_digest(folder / MANIFEST),
            manifest=manifest,
            description=read_hand_written(Description, folder / ENTRY_FILE),
            outcomes={each.name: _possible_outcomes(folder, each) for each in protocols},
            known=frozenset(each.name for each in protocols if _is_known(each, registry)),
        )

    def copy_to(self, target: Path) -> None:
        """Only what the manifest lists, so that a verdict covers all that ran. It fetches what has a url."""
        for name, file in self.manifest.files.items():
            (path := target / name).parent.mkdir(parents=True, exist_ok=True)
            if file.url and not (self.folder / name).is_file():
                _download(file.url, file.bytes, path)
            else:
                shutil.copyfile(self.folder / name, path)
            _compare(path, file, name)


def describe_file(path: Path, url: str | None = None) -> File:
    with path.open("rb") as file:
        return File(bytes=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest(), url=url)


def _compare(path: Path, listed: File, name: str) -> None:
    if not path.is_file():
        raise RefusedError(f"{name} is missing")
    if describe_file(path, listed.url) != listed:
        raise RefusedError(f"{name} is not the file that was packed: its hash differs")


def _download(url: str, size: int, target: Path) -> None:
    """Stops a byte past the stated size, which the hash then refuses."""
    try:
        with urlopen(url, timeout=60) as response, target.open("wb") as file:
            while block := response.read(min(2**20, size + 1 - file.tell())):
                file.write(block)
    except (OSError, HTTPException, ValueError) as error:
        raise InputError(f"cannot download {printable(url)} ({error}); put it into the bundle yourself") from None


def _texts(value: object, place: Place) -> Iterator[tuple[Place, str]]:
    """Which values are paths is known only to the code, so all are held to the rule for paths."""
    if isinstance(value, str):
        yield place, value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, place)
    elif isinstance(value, Table):
        for key, item in value.items():
            yield from _texts(item, value.at(key))


def _possible_outcomes(folder: Path, protocol: Protocol) -> Outcomes:
    name = outcomes_file(protocol)
    outcomes = read_json(Outcomes, folder / name)
    columns = outcomes.index, outcomes.labels, outcomes.clean, outcomes.attacked, set(outcomes.index)
    if {*map(len, columns)} != {protocol.samples}:
        raise RefusedError(f"{name} must have one outcome for each of {protocol.samples:,} different images")
    counts = {*outcomes.clean, *outcomes.attacked}
    if outcomes.trials not in (1, FRESH_DRAWS) or not 0 <= min(counts) <= max(counts) <= outcomes.trials:
        raise RefusedError(f"{name} is impossible: it must count from 0 to its trials, which are 1 or {FRESH_DRAWS}")
    return outcomes


def _is_known(claimed: Protocol, registry: Registry) -> bool:
    if claimed.name not in registry.sections["protocols"]:
        return False
    own = read_protocol(registry, claimed.name, COMMAND_LINE)
    if own.version == claimed.version and (differences := own.differences(claimed)):
        raise RefusedError(f"it claims {own.name}, version {own.version}, but has another {' and '.join(differences)}")
    return own.version == claimed.version
