"""An attack that chooses the pattern which error diffusion gives."""

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from bench.attacks.core.ball import Ball, Norm, length, per_image, unit
from bench.attacks.core.engine import Best, Engine
from bench.attacks.core.error_diffusion import ErrorDiffusion
from bench.attacks.core.losses import margin_loss
from bench.attacks.core.steps import Perturb
from bench.attacks.core.threat import Threat
from bench.attacks.core.view import Setting, View

_MOMENTUM = 0.9  # each pattern has another gradient
_NUDGES = (0.0, 0.4, 0.7, 1.0)  # as shares of the longest that a value may take
_MEAN_COST = 0.51  # of those in L2, in units of the longest's cube over a quantization step
_SMOOTH_SHARE = 0.3  # of an L2 radius, for following the gradient as usual
_SPENDABLE = 0.999


@dataclass(frozen=True, kw_only=True)
class SteerDither(Perturb):
    """Follows the scan, and nudges each value that lies near a threshold to the side that the gradient prefers.

    Any change gives another pattern from there on, which is noise to PGD. In the scan's order a choice stays made, so a
    small nudge buys a whole quantization step. The model's own preprocessing shows which nudges work.
    """

    steps: int = 20  # scans, each after one gradient

    def __post_init__(self) -> None:
        self.require_positive("steps")

    @property
    def norms(self) -> tuple[Norm, ...]:
        return ("linf", "l2")

    def unsupported(self, setting: Setting, threat: Threat) -> str | None:
        return None if setting.traits.diffuses_error else "needs a model that dithers by error diffusion"

    def perturb(self, view: View, x: Tensor, y: Tensor, ball: Ball, rng: torch.Generator) -> Tensor:
        if not (diffusion := ErrorDiffusion.find(view.model.members[0], x)):
            return x.clone()  # the attacker's images have been dithered already
        best = Best(engine := Engine(view, rng), x, y)
        for index in torch.arange(len(x), device=x.device).split(view.batch):
            current, momentum = x[index], torch.zeros_like(x[index])
            for step in range(self.steps + 1):
                result = engine.gradient(current, margin_loss, y[index])
                best.offer(index, current, result)
                keep = torch.isin(index, best.remaining())
                index, momentum = index[keep], (_MOMENTUM * momentum + unit(result.gradient, "l2"))[keep]
                if step == self.steps or not len(index):
                    break
                current = _scan(diffusion, x[index], unit(momentum, "l2"), ball, rng)
        return best.conclude()


@torch.no_grad()
def _scan(diffusion: ErrorDiffusion, x: Tensor, gradient: Tensor, ball: Ball, rng: torch.Generator) -> Tensor:
    """A value's error goes to its later neighbours, so a higher output gains its gradient less theirs."""
    passed_on = _mean_of_later_neighbours(gradient, diffusion.turns)
    gain, in_l2 = gradient - passed_on, ball.norm == "l2"
    current = ball.project(x, x + (_SMOOTH_SHARE if in_l2 else 1) * ball.radius * ball.ascent(passed_on))
    lowest, highest = (x - ball.radius).clamp_min(0), (x + ball.radius).clamp_max(1)
    quantization_step = length(diffusion.dither(x, rng) - x, "linf")
    nudges, budget = x.new_tensor(_NUDGES).view(-1, 1, 1, 1), (_SPENDABLE * ball.radius) ** 2
    # In L2 a nudge is worth its cost up to the root of its gain. What is left of the radius sets the scale.
    worth = gain.abs().sqrt()
    costs = _MEAN_COST * worth.pow(3).sum(1) / quantization_step.view(-1, 1, 1)
    for turn in diffusion.turns.unique():
        at = (..., *(diffusion.turns == turn).nonzero(as_tuple=True))
        longest = 2 * ball.radius * gain[at].sign()
        if in_l2:
            left = (budget - length(current - x, "l2").square()).clamp_min(0)
            scale = (left / costs[:, diffusion.turns >= turn].sum(1)).nan_to_num(0, 0).pow(1 / 3)
            longest = scale.view(-1, 1, 1) * worth[at] * gain[at].sign()
        tried = current.repeat(len(nudges), 1, 1, 1, 1)
        tried[at] = (current[at] + nudges * longest).clamp(lowest[at], highest[at])
        outputs = diffusion.dither(tried.flatten(0, 1), rng).view_as(tried)[at]
        merit = gain[at] * outputs - (passed_on[at] * (tried[at] - current[at])).abs()
        chosen = current.clone()
        chosen[at] = tried[at].gather(0, merit.argmax(0, keepdim=True))[0]
        if in_l2:  # projecting afterwards would change the pattern
            chosen = torch.where(per_image(length(chosen - x, "l2").square() <= budget), chosen, current)
        current = chosen
    return current


def _mean_of_later_neighbours(values: Tensor, turns: Tensor) -> Tensor:
    """Close to the common kernels, in which a neighbour at a side gets more than one at a corner."""
    (height, width), total = turns.shape, torch.zeros_like(values)
    padded_values, padded_turns = (functional.pad(each, (1, 1, 1, 1)) for each in (values, turns))
    for down, across in product(range(3), repeat=2):
        shifted = (..., slice(down, down + height), slice(across, across + width))
        total += (2 if 1 in (down, across) else 1) / 6 * padded_values[shifted] * (padded_turns[shifted] > turns)
    return total
