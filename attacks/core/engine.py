"""The gradient engine: the one place where attacks run the attacker's model."""

import math
from collections.abc import Iterator
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from bench.attacks.core.ball import per_image
from bench.attacks.core.evasion import as_ordinary, can_reject, folded
from bench.attacks.core.losses import Loss, others, spread
from bench.attacks.core.stacking import CHECKED_COPIES, STACKED_DRAWS, draws_are_independent, stack_sizes, stacked
from bench.attacks.core.tuning import Precision, tuned
from bench.attacks.core.view import View
from bench.defenses.core.defense import Defense
from bench.defenses.core.gradients import input_gradient, without_masks
from bench.defenses.core.model import Model
from bench.defenses.core.rejection import is_rejection
from bench.defenses.core.speedups import FastModel, is_plain_float32

# Rounding differs with the batch an image is in. A win must be this share of the logits' spread to hold in any.
SAFE_SHARE = 1e-5
_MATERIAL_RISE = 0.05  # of the whole rise of the loss (Pintor et al. 2022, "incomplete optimization")
_HAIR = 1e-6
_CPU_MEGABYTES = 2000  # for the gradient of one batch


class Evaluation(NamedTuple):
    loss: Tensor
    logits: Tensor  # the mean over members, keys and draws
    labels: Tensor  # the model's own decision: for an ensemble, its vote
    gradient: Tensor

    def split(self, parts: int) -> list["Evaluation"]:
        return [Evaluation(*each) for each in zip(*(values.tensor_split(parts) for values in self), strict=True)]


class Engine:
    """Losses and gradients of the attacker's model, averaged over its keys and random draws, in batches that fit.

    Ask for `fine` precision where small changes of the logits matter, as in a minimum-norm attack. A model that can
    reject looks like an ordinary one, which gives a rejected image its true label, or a class other than its target.
    """

    def __init__(self, view: View, rng: torch.Generator, precision: Precision = "fast") -> None:
        if not view.models:
            raise PermissionError("this attack uses weights, but does not list them in `needs`")
        self.view = view
        self.rng = rng
        self.models = [self._tuned(model, precision) for model in view.models]
        # Dropping a fooled image is safe only if it is certain to fool the deployed model too.
        self.exact = view.deployed and not view.traits.random
        self.repeatable = not (view.traits.random or view.traits.noisy_gradient or view.traits.batch_dependent)
        self._is_first_gradient = True
        self._can_stack = False if is_plain_float32() or view.traits.batch_dependent else None  # None until checked

    @torch.no_grad()
    def logits(self, x: Tensor) -> Tensor:
        return torch.cat([self._mean_logits(part) for part in x.split(self.view.batch)])

    def gradient(self, x: Tensor, loss: Loss, *arguments: Tensor) -> Evaluation:
        """`loss(logits, *arguments)` and its gradient at `x`. Each argument has one row per image."""
        result = self._gradient(x, loss, arguments, fold=True)
        if self._is_first_gradient:
            self._is_first_gradient = False
            self._note_useless(result.gradient)
        return _made_finite(result)

    def unfolded_gradient(self, x: Tensor, loss: Loss, *arguments: Tensor) -> Evaluation:
        """The same, but the loss sees any reject column, and a label may be a rejection."""
        return _made_finite(self._gradient(x, loss, arguments, fold=False))

    def loss(self, x: Tensor, loss: Loss, *arguments: Tensor) -> Evaluation:
        """For a run's last point, from which no step follows. The gradient is zero."""
        return self._gradient(x, loss, arguments, fold=True, backward=False)

    @torch.no_grad()
    def can_reject(self, x: Tensor) -> bool:
        return can_reject(self.view.model.defense, self._logits(self.models[0], x[:1]), self.view.classes)

    @torch.no_grad()
    def confirm(self, x: Tensor, labels: Tensor, targeted: bool = False, lead: float = 0.0) -> Tensor:
        """Which images miss their label (or reach it, if it is a target) in float32, by `lead` and a safe margin."""
        verdicts = []
        for part, part_labels in _batches(self.view.batch, x, labels):
            logits = self._logits(self._in_float32, part)
            doubt = lead + SAFE_SHARE * spread(logits)[..., None]
            label = torch.nn.functional.one_hot(part_labels, logits.shape[2])
            doubted = logits + (-doubt if targeted else doubt) * label
            if logits.shape[2] == self.view.classes + 1:
                doubted[..., -1] += SAFE_SHARE * spread(logits)
            decision = self.view.model.defense.vote(doubted)
            verdicts.append(((decision == part_labels) == targeted) & ~is_rejection(decision, self.view.classes))
        return torch.cat(verdicts)

    @cached_property
    def _in_float32(self) -> FastModel:
        return self._tuned(self.view.model, "exact")

    def _tuned(self, model: Model, precision: Precision) -> FastModel:
        return tuned(model, self.view.shape, precision, self.view.traits.random, self.view.notes)

    def _logits(self, fast: FastModel, x: Tensor) -> Tensor:
        self.view.notes.forward_passes += len(x)
        return without_masks(fast.run(lambda model: model.logits(x.clone(), self.rng), x))

    def _mean_logits(self, x: Tensor) -> Tensor:
        draws = (self._logits(fast, x) for fast in self.models * self.view.draws)
        ordinary = (self._ordinary(each, x, [])[0] if self._rejects(each) else each for each in draws)
        return torch.stack([each.mean(0) for each in ordinary]).mean(0)

    def _rejects(self, logits: Tensor) -> bool:
        """By the logits in hand, since a classifier inside a detector has no reject column."""
        abstains = self.view.traits.rejects and type(self.view.model.defense).vote is not Defense.vote
        return logits.shape[2] == self.view.classes + 1 or (abstains and logits.shape[2] == self.view.classes)

    def _ordinary(self, logits: Tensor, x: Tensor, arguments: list[Tensor]) -> tuple[Tensor, Tensor]:
        goal, classes = self.view.goal, self.view.classes
        decisions = self.view.model.defense.vote(logits.detach())
        # Without a goal, a loss's first argument is the labels.
        losing = goal.of(x) if goal else next(iter(arguments), None)
        if losing is None:
            return logits[..., :classes], decisions
        if goal and goal.targets is not None:
            losing = others(logits.detach().mean(0)[:, :classes], losing).argmax(1)
        return as_ordinary(logits, decisions, losing, classes, folded)

    def _gradient(
        self, x: Tensor, loss: Loss, arguments: tuple[Tensor, ...], fold: bool, backward: bool = True
    ) -> Evaluation:
        batches = _batches(self._gradient_batch, x, *arguments)
        parts = [self._evaluate(_off_edges(part), loss, rest, fold, backward) for part, *rest in batches]
        return parts[0] if len(parts) == 1 else Evaluation(*map(torch.cat, zip(*parts, strict=True)))

    @cached_property
    def _gradient_batch(self) -> int:
        """A GPU that runs out of memory raises, and is tried with fewer images. A CPU's process is killed."""
        fitting = max(_CPU_MEGABYTES // max(self.view.traits.gradient_megabytes, 1), 1)
        return self.view.batch if self.view.device.type == "cuda" else min(self.view.batch, fitting)

    def _evaluate(self, x: Tensor, loss: Loss, arguments: list[Tensor], fold: bool, backward: bool) -> Evaluation:
        notes, draws, tracks = self.view.notes, self.view.draws, backward and self.view.traits.tracks_gradients

        def run(fast: FastModel, copies: int, rows: slice = slice(None)) -> Evaluation:
            images, *rest = (stacked(each[rows], copies) for each in (x, *arguments))
            notes.gradient_passes += len(images) * backward
            notes.forward_passes += len(images) * (not backward)
            one_pass = partial(self._one_pass, x=images, loss=loss, arguments=rest, fold=fold, tracks=tracks)
            return fast.run(one_pass, images, tracks)

        room = min(self._gradient_batch // max(len(x), 1), draws)  # for copies of the images
        if room > 1 and tracks and self._can_stack is None:
            copies = min(CHECKED_COPIES, self._gradient_batch)
            self._can_stack = draws_are_independent(lambda: run(self.models[0], copies, slice(1)).gradient)
            notes.speedups = sorted({*notes.speedups, *[STACKED_DRAWS] * self._can_stack})
        stacks = stack_sizes(draws, room if self._can_stack else 1)
        first, *rest = (each for size in stacks for fast in self.models for each in run(fast, size).split(size))
        if not rest:
            return first
        losses, logits, _, gradients = (torch.stack(values) for values in zip(first, *rest, strict=True))
        # A draw with a NaN gradient must not spoil the others.
        return Evaluation(losses.mean(0), logits.mean(0), logits.mean(0).argmax(1), gradients.nanmean(0))

    @torch.enable_grad()
    def _one_pass(
        self, model: Model, x: Tensor, loss: Loss, arguments: list[Tensor], fold: bool, tracks: bool
    ) -> Evaluation:
        x = x.detach().requires_grad_(tracks)
        logits = without_masks(model.logits(x.clone(), self.rng))  # a defense may edit its input in place
        if fold and self._rejects(logits):
            logits, decisions = self._ordinary(logits, x, arguments)
        else:
            decisions = model.defense.vote(logits.detach())
        if len(logits) == 1:
            value = loss(logits[0], *arguments)
        else:  # a soft minimum, so that the effort goes to the members that are still right
            losses = torch.stack([loss(member, *arguments) for member in logits])
            value = math.log(len(logits)) - (-losses).logsumexp(0)
        return Evaluation(value.detach(), logits.detach().mean(0), decisions, input_gradient(value.sum(), x))

    def _note_useless(self, gradient: Tensor) -> None:
        """Evidence for the audit, taken once because reading it makes the host wait for the device."""
        flat = gradient.flatten(1)
        self.view.notes.gradients += len(flat)
        self.view.notes.zero_gradients += int((flat == 0).all(1).sum())
        self.view.notes.non_finite_gradients += int((~flat.isfinite()).any(1).sum())


def _batches(size: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(tensor.split(size) for tensor in tensors), strict=True)


def _made_finite(result: Evaluation) -> Evaluation:
    """Not in place, since the gradient of a sum is one number, expanded."""
    return result._replace(gradient=result.gradient.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0))


def _off_edges(x: Tensor) -> Tensor:
    """Moves 0 and 1 a hair inwards. On its bounds `clamp` passes no gradient, which would freeze those values.

    No other value moves: a quantizer may have a step beside it, and a transformed image may lie outside the box.
    """
    inwards = x.clone().eq_(0).sub_(x.clone().eq_(1))  # on a CPU, boolean masks take four times as long
    return x.add(inwards, alpha=_HAIR)


class Best:
    """Each image's best candidate so far, and which images are finished.

    An attack offers every iterate and goes on with the images that `still_open` returns. `index` always holds the
    positions, in the attack's own input, of the rows offered.
    """

    def __init__(self, engine: Engine, x: Tensor, labels: Tensor, targeted: bool = False) -> None:
        self.engine = engine
        self.labels = labels
        self.targeted = targeted
        self.images = x.clone()
        self.loss = torch.full((len(x),), -torch.inf, device=x.device)
        self.finished = torch.zeros(len(x), dtype=torch.bool, device=x.device)
        self._fools = torch.zeros_like(self.finished)  # if the engine is exact: and awaits confirmation
        self._offers = 0
        self._rises = torch.zeros(2, len(x), device=x.device)  # of the loss: before, and in, a run's last tenth
        self._is_late = False

    def steps(self, count: int) -> Iterator[int]:
        """Numbers one run's passes: the start, then one per step. From it, `conclude` knows the last tenth."""
        for step in range(count + 1):
            self._is_late = step > 0.9 * count
            yield step

    def offer(self, index: Tensor, candidates: Tensor, result: Evaluation, repeats: bool = False) -> None:
        """Keep a candidate that has the highest loss yet. On the deployed model, one that fools it comes first.

        Set `repeats` if an image may have several rows.
        """
        self._offers += 1
        loss, fools = result.loss, (result.labels == self.labels[index]) == self.targeted
        if repeats:
            rows = winners(index, loss.masked_fill(fools, torch.inf) if self.engine.exact else loss, len(self.loss))
            candidates, loss, fools = candidates[rows], loss[rows], fools[rows]
        held_loss, held_fools = self.loss[index], self._fools[index]
        better = loss > held_loss
        if self.engine.exact:
            better = torch.where(fools == held_fools, better, fools) & ~self.finished[index]
        loss = torch.where(better, loss, held_loss)
        self._rises[int(self._is_late)][index] += (loss - held_loss).nan_to_num_(posinf=0.0)  # a start is no rise
        self._fools[index] = torch.where(better, fools, held_fools)
        self.loss[index] = loss
        self.images[index] = torch.where(per_image(better), candidates, self.images[index])

    def still_open(self, index: Tensor, exhausted: Tensor | None = None) -> Tensor | slice:
        """Selects the rows of `index` to go on with. A GPU is asked only now and then, since the host must wait.

        `exhausted` marks the rows whose run has nothing new to offer.
        """
        if index.is_cuda and self._offers % 4:
            return slice(None)
        if not self._settle() and (exhausted is None or not exhausted.any()):
            return slice(None)
        return (~(self.finished[index] if exhausted is None else self.finished[index] | exhausted)).nonzero()[:, 0]

    def remaining(self) -> Tensor:
        """The positions of all unfinished images, for the next restart or stage."""
        self._settle()
        return (~self.finished).nonzero()[:, 0]

    def conclude(self, start: Tensor | None = None) -> Tensor:
        """The best images. Tells the audit how many are unfooled, and how many of those more steps might fool.

        The loss's rise counts from `start`, or else from the first offer.
        """
        self._settle()
        unfooled = ~(self.finished | self._fools)
        rise = self._rises.sum(0) if start is None else self.loss - start
        rising = self._rises[1] > _MATERIAL_RISE * rise.abs()
        self.engine.view.notes.optimized += int(unfooled.sum())
        self.engine.view.notes.unconverged += int((unfooled & rising).sum())
        return self.images

    def _settle(self) -> bool:
        """Confirm the new successes, and say whether there were any to confirm."""
        if not self.engine.exact:
            return False
        suspects = self._fools.nonzero()[:, 0]
        if len(suspects):
            self.finished[suspects] = self.engine.confirm(self.images[suspects], self.labels[suspects], self.targeted)
            self._fools.zero_()
        return len(suspects) > 0


def winners(index: Tensor, merit: Tensor, images: int) -> Tensor:
    """For each row, the row of the same image with the most merit. Writes through `index` then cannot disagree."""
    merit = merit.nan_to_num(nan=-torch.inf)
    most = merit.new_full((images,), -torch.inf).scatter_reduce_(0, index, merit, "amax")
    rows = torch.arange(len(index), device=index.device) * (merit == most[index])
    return index.new_zeros(images).scatter_reduce_(0, index, rows, "amax")[index]
