"""FGSM, projected gradient descent, and its forms for dead zones and for dithering."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from bench.attacks.core.ball import Ball, Norm
from bench.attacks.core.engine import Best, Engine
from bench.attacks.core.losses import cross_entropy, named_loss
from bench.attacks.core.steps import Perturb
from bench.attacks.core.view import View
from bench.attacks.gradient.common import goal, require_choice
from bench.attacks.gradient.cycles import Visited


@dataclass(frozen=True, kw_only=True)
class FGSM(Perturb):
    """One step to the edge of the ball (Goodfellow, Shlens and Szegedy 2015)."""

    @property
    def steps(self) -> int:
        """The audit compares attacks of many steps with those of one."""
        return 1

    @property
    def norms(self) -> tuple[Norm, ...]:
        return ("linf", "l2")

    def perturb(self, view: View, x: Tensor, y: Tensor, ball: Ball, rng: torch.Generator) -> Tensor:
        gradient = Engine(view, rng).gradient(x, cross_entropy, y).gradient
        return ball.project(x, x + ball.radius * ball.ascent(gradient))


@dataclass(frozen=True, kw_only=True)
class PGD(Perturb):
    """Projected gradient descent (Madry et al. 2018; equation 4.7). Returns its best iterate, not its last.

    On a deterministic model, a run that falls into a cycle ends there, with the result that it would have had.
    """

    steps: int = 50
    step_size: float | None = None  # eps / 4 if not given
    restarts: int = 1
    random_start: bool = True
    loss: Literal["ce", "margin"] = "ce"
    targeted: bool = False

    def __post_init__(self) -> None:
        self.require_positive("steps", "step_size", "restarts")
        require_choice("loss", self.loss, ("ce", "margin"))

    @property
    def norms(self) -> tuple[Norm, ...]:
        return ("linf", "l2")

    def resolved(self, ball: Ball, channels: int) -> dict[str, float]:
        return {"step_size": self.step_size or ball.radius / 4}

    def perturb(self, view: View, x: Tensor, y: Tensor, ball: Ball, rng: torch.Generator) -> Tensor:
        engine = Engine(view, rng)
        labels, loss = goal(self, y, view), named_loss(self.loss, self.targeted)
        step_size = self.resolved(ball, view.shape[0])["step_size"]
        best = Best(engine, x, labels, self.targeted)
        for _ in range(self.restarts):
            index = best.remaining()
            source, visited = x[index], Visited(x)
            current = ball.sample(source, rng) if self.random_start else source
            for _ in best.steps(self.steps):
                if not len(index):
                    break
                result = engine.gradient(current, loss, labels[index])
                best.offer(index, current, result)
                cycled = visited.again(index, current, result.loss) if engine.repeatable else None
                gradient = self._steer(result.gradient, engine, labels[index], source, current, ball)
                current = ball.project(source, current.add(ball.ascent(gradient), alpha=step_size))
                keep = best.still_open(index, cycled)
                index, source, current = index[keep], source[keep], current[keep]
        return best.conclude()

    def _steer(
        self, gradient: Tensor, engine: Engine, labels: Tensor, source: Tensor, current: Tensor, ball: Ball
    ) -> Tensor:
        return gradient


@dataclass(frozen=True, kw_only=True)
class BlurredPGD(PGD):
    """Follows a blurred gradient (Dong et al. 2019). Dithering turns all but a coarse change into noise."""

    def _steer(
        self, gradient: Tensor, engine: Engine, labels: Tensor, source: Tensor, current: Tensor, ball: Ball
    ) -> Tensor:
        for _ in range(3):  # close to a Gaussian of 1.4 pixels
            gradient = functional.avg_pool2d(functional.pad(gradient, (1, 1, 1, 1)), 3, stride=1)
        return gradient


@dataclass(frozen=True, kw_only=True)
class DeadZonePGD(PGD):
    """A value with no gradient, as below a threshold, heads for the edge of the ball at which it has an outward one.

    Moving such a value costs nothing, and this works wherever in the model the dead zone is. A step takes three passes.
    """

    @property
    def norms(self) -> tuple[Norm, ...]:
        return ("linf",)

    def _steer(
        self, gradient: Tensor, engine: Engine, labels: Tensor, source: Tensor, current: Tensor, ball: Ball
    ) -> Tensor:
        engine.view.notes.crossed_dead_zones = 1
        dead, loss = gradient == 0, named_loss(self.loss, self.targeted)
        above, below = (
            engine.gradient(torch.where(dead, ball.project(source, source + way), current), loss, labels).gradient
            for way in (ball.radius, -ball.radius)
        )
        return torch.where(dead, above.clamp_min(0) + below.clamp_max(0), gradient)
