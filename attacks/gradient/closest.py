"""What minimum-norm attacks share: the smallest success so far, and its final check in float32."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from attacks.core.ball import Ball, Norm, length, per_image, shrink
from attacks.core.engine import SAFE_SHARE, Engine, Evaluation, winners
from attacks.core.losses import margin, named_loss, spread
from attacks.core.steps import Perturb
from attacks.core.view import View
from attacks.gradient.common import goal

# A GPU searches in TF32, so aim this share of the logits' spread past the boundary. `conclude` takes it back.
_SLACK = 1e-3
_STRETCHES = (1.0, 1.01, 1.1, 2.0)
_BISECTIONS = 12


class Closest:
    """Each image's smallest success so far. `index` holds the positions in `source` of the rows offered."""

    def __init__(
        self, engine: Engine, x: Tensor, labels: Tensor, norm: Norm, targeted: bool = False, confidence: float = 0.0
    ) -> None:
        self.engine, self.source, self.labels = engine, x, labels
        self.norm, self.targeted = norm, targeted
        self.images = x.clone()
        self.distance = x.new_full((len(x),), torch.inf)
        # Measured on the sources, since on the boundary the logits of two classes have no spread.
        typical = float(spread(engine.logits(x)).nanmean().nan_to_num())
        self.lead = confidence + _SLACK * typical  # what a search must win by
        self._final_lead = confidence + SAFE_SHARE * typical
        self._can_confirm = len(engine.view.models) == 1 and not engine.view.traits.random
        if self._can_confirm:
            self.distance.masked_fill_(self._confirm(x, labels), 0)

    def remaining(self, beyond: float = 0.0) -> Tensor:
        """The positions of the images with no success within this distance."""
        return (self.distance > beyond).nonzero()[:, 0]

    def hinge(self, logits: Tensor, labels: Tensor) -> Tensor:
        """A loss that rises to zero, which it reaches at a success."""
        return (named_loss("margin", self.targeted)(logits, labels) - self.lead).clamp_max(0)

    def offer(
        self, index: Tensor, candidates: Tensor, size: Tensor, result: Evaluation, repeats: bool = False
    ) -> Tensor:
        """Keep the successes that are smallest yet, and say which rows succeed. `size` is each one's distance."""
        labels = self.labels[index]
        succeeds = ((result.labels == labels) == self.targeted) & (margin(result.logits, labels).abs() >= self.lead)
        size = torch.where(succeeds, size, torch.inf)
        if repeats:
            rows = winners(index, -size, len(self.source))
            candidates, size = candidates[rows], size[rows]
        held = self.distance[index]
        self.images[index] = torch.where(per_image(size < held), candidates, self.images[index])
        self.distance[index] = torch.fmin(size, held)
        return succeeds

    def conclude(self) -> Tensor:
        """The smallest successes, moved to just past float32's boundary. Where none holds, the source image."""
        index = ((self.distance > 0) & self.distance.isfinite()).nonzero()[:, 0]
        if not self._can_confirm or not len(index):
            return self.images
        x, labels = self.source[index], self.labels[index]
        self.images[index] = self._tighten(x, self._secure(x, self.images[index], labels), labels)
        return self.images

    def _confirm(self, images: Tensor, labels: Tensor) -> Tensor:
        return self.engine.confirm(images, labels, self.targeted, self._final_lead)

    def _secure(self, x: Tensor, found: Tensor, labels: Tensor) -> Tensor:
        """Lengthen the perturbations that float32 does not confirm, until it does."""
        secured, doubtful = x.clone(), torch.arange(len(x), device=x.device)
        for stretch in _STRETCHES:
            images = found[doubtful].add(found[doubtful] - x[doubtful], alpha=stretch - 1).clamp_(0, 1)
            holds = self._confirm(images, labels[doubtful])
            secured[doubtful[holds]] = images[holds]
            if not len(doubtful := doubtful[~holds]):
                break
        return secured

    def _tighten(self, x: Tensor, images: Tensor, labels: Tensor) -> Tensor:
        """Bisect each perturbation's length."""
        delta = images - x
        low, high = x.new_zeros(len(x)), length(delta, self.norm)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            shorter = (x + shrink(delta, self.norm, middle)).clamp_(0, 1)
            holds = self._confirm(shorter, labels)
            images = torch.where(per_image(holds), shorter, images)
            low, high = torch.where(holds, low, middle), torch.where(holds, middle, high)
        return images


@dataclass(frozen=True, kw_only=True)
class MinimumNorm(Perturb, ABC):
    """Returns the smallest change that fools the attacker's model, or the source image if it finds none.

    That says little where the attacker's model is not the deployed one, or is random: a wrong key errs on most
    images unchanged, and the smallest success of a random model is its luckiest draw.
    """

    @property
    def minimum_norm(self) -> bool:
        return True

    def perturb(self, view: View, x: Tensor, y: Tensor, ball: Ball, rng: torch.Generator) -> Tensor:
        targeted, confidence = getattr(self, "targeted", False), getattr(self, "confidence", 0.0)
        closest = Closest(Engine(view, rng, "fine"), x, goal(self, y, view), ball.norm, targeted, confidence)
        if len(index := closest.remaining()):
            self.search(closest, index, ball)
        return closest.conclude()

    @abstractmethod
    def search(self, closest: Closest, index: Tensor, ball: Ball) -> None:
        """Offer candidates for the images at `index`, of which there is at least one."""


def cosine(start: float, end: float, progress: float) -> float:
    """Anneals from `start` to `end` as `progress` goes from 0 to 1."""
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2
