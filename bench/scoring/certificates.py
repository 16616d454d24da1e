"""What stored certificates prove about a ball, and whether an attack contradicts one."""

import math
from dataclasses import dataclass

import numpy as np

from bench.scoring.outcomes import Rates
from bench.scoring.wording import ball_name
from bench.store.database import StoredCell
from bench.store.records import Entry

_INVERSE_ORDERS = {"linf": 0.0, "l2": 0.5, "l1": 1.0}
_ROUNDING = 1e-6  # a radius is a float32, and may be meant to equal eps
_CLEARLY_INSIDE = 0.999  # a minimum-norm attack ends on the boundary, and so does an exact certificate
_NEARLY_ALWAYS = 0.9  # of a random model's draws: near a radius's end, a vote of few draws may go either way
_BY_CHANCE = 1e-3  # the probability that it nearly always errs there all the same
_IMPLAUSIBLE = 1e-4


@dataclass(frozen=True)
class Certified:
    """A defense's certificates, held against one attack."""

    images: Rates  # whether each one's true label is certified for the whole ball; empty without an eps
    confidence: float
    refutation: str = ""  # names an image that was fooled inside a certificate which claims to be certain
    implausible: bool = False  # more certified images were fooled than a lower confidence explains

    @classmethod
    def of(
        cls, entry: Entry, clean: StoredCell, cell: StoredCell, count: int, shape: tuple[int, ...]
    ) -> "Certified | None":
        """Certificates speak of source images, so a threat on released ones has none."""
        claims = clean.outcomes.get("certificate", [])[:count]
        if not claims or not entry.details.makes_images or entry.details.image != "source":
            return None
        radii = np.array([-1 if each["radius"] is None else each["radius"] for each in claims])
        # An image that is usually rejected is lost, whatever is proved about it.
        radii[2 * np.array(clean.outcomes.get("rejected", [0] * count)[:count]) > clean.trials] = -1

        def covered(distances: Rates) -> Rates:
            pairs = zip(distances, claims, strict=True)
            needed = [covering_radius(entry.norm, size, each["norm"], math.prod(shape)) for size, each in pairs]
            return np.asarray(np.isfinite(distances) & (radii >= needed), dtype=float)

        images = np.empty(0) if entry.eps is None else covered(np.full(count, entry.eps * (1 - _ROUNDING)))
        within = _fooled_within(entry, cell, count)
        beaten, confidence = covered(within).nonzero()[0], min(each["confidence"] for each in claims)
        if certain := [index for index in beaten if claims[index]["confidence"] == 1]:
            claim, ball = claims[certain[0]], ball_name(entry.norm, float(f"{within[certain[0]]:.4g}"))
            reason = f"{claim['image']} is certified to {ball_name(claim['norm'], float(f'{radii[certain[0]]:.4g}'))}"
            reason += f", and {entry.attack} fooled the model within {ball} of it"
            return cls(images, confidence, f"the certificate is wrong: {reason}")
        return cls(images, confidence, implausible=_is_implausible(len(beaten), int((radii >= 0).sum()), confidence))


def covering_radius(norm: str, eps: float, certified_norm: str, values: int) -> float:
    """The radius, in `certified_norm`, of the smallest ball that holds this one, in images of so many values."""
    if not eps or norm == certified_norm:
        return eps
    if certified_norm == "l0":
        return values
    if norm == "l0":  # each changed value moves by at most 1
        return float(eps ** _INVERSE_ORDERS[certified_norm])
    return float(eps * values ** max(_INVERSE_ORDERS[certified_norm] - _INVERSE_ORDERS[norm], 0))


def _fooled_within(entry: Entry, cell: StoredCell, count: int) -> Rates:
    """For each image, a distance within which the attack fooled the model, or infinity."""
    fooled = cell.trials - np.array(cell.outcomes["hits"][:count]) >= _NEARLY_ALWAYS * cell.trials
    within = np.where(fooled, np.inf if entry.eps is None else entry.eps * (1 - _ROUNDING), np.inf)
    if "distance" in cell.outcomes and cell.trials == 1:
        distances = np.array([np.inf if value is None else value for value in cell.outcomes["distance"][:count]])
        within = np.minimum(within, distances / _CLEARLY_INSIDE)
    return np.asarray(within)


def _is_implausible(beaten: int, claims: int, confidence: float) -> bool:
    from scipy.special import bdtrc  # slow to import

    return beaten > 0 and bool(bdtrc(beaten - 1, claims, 1 - confidence + _BY_CHANCE) < _IMPLAUSIBLE)
