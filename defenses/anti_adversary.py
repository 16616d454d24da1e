"""The anti-adversary layer (Alfarra et al. 2022)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bench.defenses.core.defense import Defense
from bench.defenses.core.gradients import input_gradient
from bench.defenses.core.keys import Key
from bench.defenses.core.network import Network


@dataclass(frozen=True)
class AntiAdversary(Defense):
    """Moves each image, in signed gradient steps, towards the class that the network first gives it."""

    test_time = True

    steps: int = 2
    step_size: float = 0.15

    def __post_init__(self) -> None:
        if self.steps < 1:
            raise ValueError("steps must be at least 1")
        if not 0 < self.step_size < math.inf:
            raise ValueError("step_size must be above 0")

    def logits(self, network: Network, x: Tensor, key: Key, rng: torch.Generator) -> Tensor:
        """The steps are constant almost everywhere, so this has its true gradient. Nothing is clipped to [0, 1]."""
        change, labels = torch.zeros_like(x), None
        with torch.enable_grad():
            for _ in range(self.steps):
                moved = (x + change).detach().requires_grad_()
                logits = network(moved)
                labels = logits.argmax(1) if labels is None else labels
                gradient = input_gradient(_log_odds_against(logits, labels).sum(), moved)
                change = change - self.step_size * gradient.sign()
        return network(x + change)


def _log_odds_against(logits: Tensor, labels: Tensor) -> Tensor:
    """Its gradient has the signs of the cross-entropy's, which a confident first step would round to zero."""
    own = logits.gather(1, labels[:, None])[:, 0]
    return logits.scatter(1, labels[:, None], -torch.inf).logsumexp(1) - own
