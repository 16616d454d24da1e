"""What jobs hand to the store. Plain data, which crosses between processes."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ModelRecord:
    id: str
    traits: dict[str, Any]
    provenance: dict[str, Any]
    curves: list[list[dict[str, float]]]  # one per member


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """The outcomes of images `start` to `stop` of a cell, in the test split's fixed order."""

    cell: str
    start: int
    stop: int
    trials: int  # `hits` counts out of this many
    outcomes: dict[str, list[Any]]
    seconds: float = 0.0
    notes: dict[str, int] = field(default_factory=dict)
    per_model: list[int] = field(default_factory=list)  # hits of each of the attacker's models
    examples: bytes | None = None  # an .npz of a few 8-bit images


@dataclass(frozen=True)
class Failure:
    id: str  # of a cell, a model or a training
    reason: str


@dataclass(frozen=True)
class Progress:
    """How many of a training's epochs are finished. It is shown and not stored."""

    epochs: int


Record = ModelRecord | Chunk | Failure | Progress


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A matrix's names for a cell. Cells have no names, so renaming recomputes nothing."""

    defense: str
    threat: str
    attack: str
    seed: int
    norm: str
    eps: float | None
    samples: int
    model: str | None = None
    cell: str | None = None  # absent until the model is trained, or if `status` is set
    clean_cell: str | None = None
    status: str | None = None  # n/a, or failed for a model that could not be made
    reason: str = ""
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def key(self) -> tuple[object, ...]:
        return self.defense, self.threat, self.attack, self.seed, self.eps
