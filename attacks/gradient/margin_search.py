"""A race between the likeliest wrong classes, after Minimum-Margin (Gao et al. 2022) and A3 (Liu et al. 2022)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bench.attacks.core.ball import Ball, Norm
from bench.attacks.core.engine import Best, Engine
from bench.attacks.core.losses import lead, margin_loss, others
from bench.attacks.core.steps import Perturb
from bench.attacks.core.view import Setting, View
from bench.attacks.core.work import Work
from bench.attacks.gradient.apgd import momentum_step
from bench.attacks.gradient.closest import cosine
from bench.attacks.gradient.common import Rows, open_pairs

_HEAT_STEPS = 3
_FINALISTS = 2
_FAR_BEHIND = 0.25  # of the image's margin; on the calibration models, restarts narrowed such a gap by at most 0.16
_EXPLORING = 0.6  # the share of a run in which the widening and the noise fade
_LINF_NOISE, _L2_NOISE = 0.5, 5.5  # in units of eps: per value, and as a length


@dataclass(frozen=True, kw_only=True)
class MarginSearch(Perturb):
    """A few steps towards each wrong class show which come closest. Those then get a run of `steps` each."""

    results_version = 4

    steps: int = 30
    classes: int = 9
    restarts: int = 0  # runs from random starts, in place of the one from the image itself
    widening: float = 1.0  # a run starts in a ball this many times as large, which gets it past local optima
    smoothing: bool = False  # meanwhile take gradients at noisy points, where units that are off at the image are on
    step_size: float = 2.0  # at first, in units of eps
    fine: bool = False  # never in bfloat16, whose gradients are slightly weaker

    def __post_init__(self) -> None:
        self.require_positive("steps", "classes", "step_size")
        if not self.widening >= 1 or self.restarts < 0:
            raise ValueError("widening must be at least 1, and restarts must not be negative")

    @property
    def norms(self) -> tuple[Norm, ...]:
        return ("linf", "l2")

    def expected_work(self, setting: Setting) -> Work:
        heats = _HEAT_STEPS * min(self.classes, setting.classes - 1)
        return Work(gradients=heats + _FINALISTS * self.steps * max(self.restarts, 1))

    def perturb(self, view: View, x: Tensor, y: Tensor, ball: Ball, rng: torch.Generator) -> Tensor:
        best = Best(Engine(view, rng, "fine" if self.fine else "fast"), x, y)
        logits = best.engine.logits(x)
        start = margin_loss(logits, y)
        targets = others(logits, y).topk(min(self.classes, view.classes - 1)).indices
        if targets.shape[1] > _FINALISTS:
            # The likeliest class goes alone, since on a weak model it leaves no image for the others.
            heat = replace(self, steps=min(_HEAT_STEPS, self.steps), widening=1.0)
            heats = [targets[:, :1], targets[:, 1:]]
            leads = [heat._run(best, x, each, ball, rng) for each in heats]
            finalists = torch.cat(leads, 1).topk(_FINALISTS)
            targets = targets.gather(1, finalists.indices)
            if self.restarts > 1:
                behind = finalists.values[:, :1] - finalists.values
                targets = targets.masked_fill(behind > _FAR_BEHIND * start.abs()[:, None], -1)
        # The leading class has all its restarts first, since a success spares the rest.
        self._run(best, x, targets.repeat_interleave(max(self.restarts, 1), 1), ball, rng)
        return best.conclude(start=start)  # a run offers nothing while it explores

    def _run(self, best: Best, x: Tensor, targets: Tensor, ball: Ball, rng: torch.Generator) -> Tensor:
        """Attacks the open images towards each column of `targets`. Returns the highest lead that each target got."""
        highest = x.new_full(targets.shape, -torch.inf)
        for index, column in open_pairs(targets, best.engine.view.batch, best.remaining):
            start = ball.sample(x[index], rng) if self.restarts else x[index]
            run = _Run(index, column, x[index], start, start)
            for step in best.steps(self.steps):
                labels = best.labels[run.index]
                point = self._noisy(run.current, step, ball, rng)
                evaluate = best.engine.gradient if step < self.steps else best.engine.loss
                result = evaluate(point, lead, labels, targets[run.index, run.column])
                if point is run.current and self._ball_at(step, ball) == ball:
                    highest[run.index, run.column] = highest[run.index, run.column].fmax(result.loss)
                    best.offer(run.index, run.current, result._replace(loss=margin_loss(result.logits, labels)), True)
                size = cosine(self.step_size * ball.radius, 0, step / self.steps)
                run.advance(result.gradient, size, self._ball_at(step + 1, ball), step)
                run.keep(best.still_open(run.index))
                if not len(run):
                    break
        return highest

    def _exploring(self, step: int) -> float:
        """Falls from 1 to 0 over the first part of a run."""
        return max(1 - step / (_EXPLORING * self.steps), 0)

    def _ball_at(self, step: int, ball: Ball) -> Ball:
        return replace(ball, eps=ball.radius * (1 + (self.widening - 1) * self._exploring(step)))

    def _noisy(self, x: Tensor, step: int, ball: Ball, rng: torch.Generator) -> Tensor:
        if not self.smoothing or not self._exploring(step):
            return x
        deviation = ball.radius * (_LINF_NOISE if ball.norm == "linf" else _L2_NOISE / x[0].numel() ** 0.5)
        noise = torch.randn(x.shape, generator=rng, device=x.device)
        return noise.mul_(deviation * self._exploring(step)).add_(x).clamp_(0, 1)


@dataclass
class _Run(Rows):
    column: Tensor
    source: Tensor
    previous: Tensor
    current: Tensor

    def advance(self, gradient: Tensor, size: float, ball: Ball, step: int) -> None:
        if ball.norm == "l2":  # the share of a step that points out of [0, 1] would be clipped, and its budget lost
            gradient = gradient.masked_fill(torch.where(gradient > 0, self.current >= 1, self.current <= 0), 0)
        sizes = gradient.new_full((len(self),), size)
        moved = momentum_step(self.source, self.previous, self.current, gradient, sizes, ball, step)
        self.previous, self.current = self.current, moved
