"""What rejudging found. It is kept with the maintainer's results, under the hash of what was judged."""

from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from bench.board.bundle import Outcomes, Strict, read_json
from bench.files import write_whole
from bench.scoring.outcomes import Rates
from bench.workspace import Workspace


class Judged(Strict):
    """How often each of some images failed to fool the model."""

    positions: list[int]  # among the protocol's images
    unfooled: list[int]
    selection: list[float]  # on other draws of a random model, by which images are compared

    def joined(self, other: "Judged") -> "Judged":
        return Judged(**{name: values + getattr(other, name) for name, values in self})

    def lowered_by(self, other: "Judged") -> "Judged":
        """For one that has every image. Choosing on the draws that are counted would favour the attacker."""
        unfooled, selection = np.array(self.unfooled), np.array(self.selection)
        wins = np.less(other.selection, selection[other.positions])
        at: NDArray[np.int64] = np.array(other.positions, np.int64)[wins]
        unfooled[at], selection[at] = np.array(other.unfooled)[wins], np.array(other.selection)[wins]
        return Judged(positions=self.positions, unfooled=unfooled.tolist(), selection=selection.tolist())


NO_IMAGES = Judged(positions=[], unfooled=[], selection=[])


class Measured(Strict):
    """A bundle under one protocol, in counts out of `trials`."""

    trials: int
    clean: list[int]
    packed: Judged  # the bundle's images
    fresh: Judged = NO_IMAGES  # those of the new attack, or of a challenge
    flags: tuple[str, ...] = ()
    own_protocol: bool = False  # it was judged by the bundle's definition, perhaps on the bundle's data

    @classmethod
    def as_claimed(cls, claimed: Outcomes) -> "Measured":
        counts = claimed.attacked
        packed = Judged(positions=list(range(len(counts))), unfooled=counts, selection=list(counts))
        return cls(trials=claimed.trials, clean=claimed.clean, packed=packed)

    @property
    def clean_rates(self) -> Rates:
        return np.asarray(np.divide(self.clean, self.trials))

    @property
    def robust(self) -> Rates:
        """Under the `packed` images."""
        return np.asarray(np.minimum(self.clean, self.packed.unfooled) / self.trials)

    def lowered_by(self, images: Judged) -> "Measured":
        return self.model_copy(update={"packed": self.packed.lowered_by(images)})


class Verdict(Strict):
    refusal: str | None = None
    results: dict[str, Measured] = Field(default_factory=dict)  # by protocol
    time: datetime = Field(default_factory=lambda: datetime.now(UTC))
    version: str = Field(default_factory=lambda: version("defense-bench"))

    def write(self, workspace: Workspace, digest: str) -> Path:
        path = workspace.verdicts / f"{digest}-{uuid4().hex[:8]}.json"
        write_whole(path, self.model_dump_json().encode())
        return path


def verdicts_on(workspace: Workspace, digest: str) -> list[Verdict]:
    """The oldest first."""
    found = (read_json(Verdict, path) for path in workspace.verdicts.glob(f"{digest}-*.json"))
    return sorted(found, key=lambda verdict: verdict.time)
