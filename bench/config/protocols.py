"""Protocols: the settings under which results from different people can stand on one board."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, replace

import torch

from bench.attacks.core.steps import Step
from bench.attacks.core.threat import Threat
from bench.config.catalog import SHIPPED, Attack, Registry
from bench.config.document import Place, Table, table_of
from bench.config.fields import convert, fill
from bench.config.plugin import Plugin
from bench.datasets.base import Dataset, Order, Source
from bench.errors import InputError

MAX_IMAGES = 100_000


@dataclass(frozen=True, kw_only=True)
class Protocol:
    name: str
    version: int  # 0 for a matrix's own settings
    dataset: str
    order: Order = "official"
    samples: int
    sha256: str | None = None  # of those images and their labels
    threat: Threat
    effort: float = 1.0  # of `auto`
    title: str = ""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.+-]{0,99}", self.name, re.ASCII):
            raise ValueError("a protocol's name is at most 100 letters, digits and the signs _ . + -")
        if self.threat.eps is None or self.threat.image != "source":
            raise ValueError("a protocol's threat needs an eps, and must be on the source images")
        if not 1 <= self.samples <= MAX_IMAGES:
            raise ValueError(f"samples must be from 1 to {MAX_IMAGES:,}")
        if not self.effort > 0:
            raise ValueError("effort must be above 0")
        if self.sha256 is not None and not re.fullmatch("[0-9a-f]{64}", self.sha256):
            raise ValueError("sha256 is 64 hexadecimal digits, as in the bundle.json of a packed result")

    def differences(self, other: "Protocol") -> list[str]:
        """The settings in which `other` departs from this one. Without a hash, any images of that name will do."""
        settled = replace(self, title=other.title, sha256=self.sha256 or other.sha256)
        return [name for name, value in vars(settled).items() if value != getattr(other, name)]

    @property
    def settings(self) -> str:
        """All but its title, for a stored matrix to say what it ran."""
        return json.dumps(asdict(replace(self, title="")), sort_keys=True)

    def images_hash(self, dataset: Dataset) -> str:
        if len(dataset.test) < self.samples:
            raise InputError(f"{self.name} has {self.samples:,} images, and the data set only {len(dataset.test):,}")
        x, y = dataset.test.take(0, self.samples, torch.device("cpu"))
        return hashlib.sha256(x.contiguous().numpy().tobytes() + y.long().numpy().tobytes()).hexdigest()

    def check_images(self, dataset: Dataset) -> None:
        if self.sha256 and self.sha256 != self.images_hash(dataset):
            raise InputError(f"the data set '{self.dataset}' here does not hold the images of {self.name}")

    def attack(self) -> Attack:
        """The shipped `auto`, whatever a registry calls by that name."""
        return (Plugin("attacks", Step, table_of({"use": "auto", "effort": self.effort}, Place(SHIPPED))),)

    def source(self, registry: Registry, where: Place) -> Plugin[Source]:
        """Its data set, as that registry defines it."""
        entry = registry.dataset(self.dataset, where).entry
        return Plugin("datasets", Source, entry.updated(table_of({"order": self.order}, where)))


def read_protocol(registry: Registry, name: str, where: Place) -> Protocol:
    """Its `threat` is a name or a mapping, and its `eps` replaces the threat's."""
    entry = registry.table("protocols", name, where)
    if "threat" not in entry:
        raise entry.place.error("'threat' is missing")
    threat, place = entry["threat"], entry.at("threat")
    if not isinstance(threat, Table):
        threat = registry.table("threats", convert(threat, str, "threat", place), place)
    resolved = fill(Threat, threat.updated(entry.only({"eps"})))
    given = {"name": name, "threat": replace(resolved, knows=tuple(sorted({*resolved.knows})))}
    protocol = fill(Protocol, entry.without("eps"), {"eps"}, given)
    if protocol.version < 1:
        raise entry.at("version").error("version counts from 1")
    registry.entry("datasets", protocol.dataset, entry.at("dataset"))
    return protocol
