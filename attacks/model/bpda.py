"""Backward-pass differentiable approximation (Athalye, Carlini and Wagner 2018)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from bench.attacks.core.rewired import Transform, rewire
from bench.attacks.core.steps import Prepare, State
from bench.attacks.core.traits import probe_backward
from bench.attacks.core.view import View, smooth_images
from bench.attacks.model.backward import CLEARLY_BETTER, IDENTITY, OWN, SURROGATES, TRIAL_STEP, Backward, trial_draws
from bench.attacks.model.structure import linear_map, resampling, run_fixed
from bench.defenses.core.keys import Key
from bench.defenses.core.model import Classifier
from bench.defenses.core.network import Network

_STAGES = ("release", "transform")
_WIDE_STEP = 32 / 255
_TRIAL_IMAGES = 16


@dataclass(frozen=True, kw_only=True)
class BPDA(Prepare):
    """Gives each stage the backward pass that best predicts what it does. The forward pass stays exact.

    The candidates are the stage's own gradient and its surrogate gradients. `release` and `transform` also try the
    identity, and a linear map fitted to the stage, which follows a shuffle where the identity cannot.
    """

    results_version = 2

    def fit(self, view: View, rng: torch.Generator) -> State:
        state: State = {}
        for name, member in _members(view):
            for stage in _STAGES:
                backward = _best_backward(getattr(member.defense, stage), member.key, view, rng)
                state |= backward.stored(f"{name}.{stage}")
            if view.traits.gradient != "true":
                with torch.no_grad():
                    x = member.preprocess(view.examples(min(_TRIAL_IMAGES, view.batch)), rng)
                head = partial(member.defense.logits, member.network)
                direction = _direction(head, member.key, x, rng)
                backward, _ = _own_or_surrogates(head, member.key, x, direction, trial_draws(view))
                state |= backward.stored(f"{name}.logits")
        return state

    def apply(self, view: View, state: State) -> View:
        if view.traits.gradient == "true" and not state:
            return view
        unmasked = {member: _unmask(member, state, name) for name, member in _members(view)}
        models = tuple(model.with_members(map(unmasked.__getitem__, model.members)) for model in view.models)
        view.notes.unmasked += 1
        return replace(view, models=models, traits=probe_backward(models[0], view.examples(2), view.traits))


def _members(view: View) -> Iterator[tuple[str, Classifier]]:
    for number, model in enumerate(view.models):
        yield from ((f"{number}.{index}", member) for index, member in enumerate(model.members))


def _unmask(member: Classifier, state: State, name: str) -> Classifier:
    head = Backward.read(state, f"{name}.logits")

    def logits(network: Network, x: Tensor, key: Key, rng: torch.Generator) -> Tensor:
        return head.behind(partial(member.defense.logits, network))(x, key, rng)

    stages = {each: Backward.read(state, f"{name}.{each}").behind(getattr(member.defense, each)) for each in _STAGES}
    return rewire(member, logits=logits, **stages)


@torch.no_grad()
def _direction(stage: Transform, key: Key, x: Tensor, rng: torch.Generator) -> Tensor:
    return torch.randn(run_fixed(stage, x, key).shape, generator=rng, device=x.device)


def _own_or_surrogates(stage: Transform, key: Key, x: Tensor, direction: Tensor, draws: int) -> tuple[Backward, float]:
    """With its gain. The stage's own is the faster, and the only one that follows a custom `autograd.Function`."""
    own, surrogates = (each.gain(stage, key, x, direction, draws=draws) for each in (OWN, SURROGATES))
    return (SURROGATES, surrogates) if surrogates > CLEARLY_BETTER * own else (OWN, own)


def _best_backward(stage: Transform, key: Key, view: View, rng: torch.Generator) -> Backward:
    x = smooth_images(_TRIAL_IMAGES, view.shape, rng)
    direction, is_true, draws = _direction(stage, key, x, rng), view.traits.gradient == "true", trial_draws(view)
    gain = partial(Backward.gain, stage=stage, key=key, x=x, direction=direction, draws=draws)
    best, best_gain = (OWN, gain(OWN)) if is_true else _own_or_surrogates(stage, key, x, direction, draws)
    size_varies = any(run_fixed(stage, x, key, draw).shape != direction.shape for draw in range(1, draws))
    if size_varies or direction.ndim != x.ndim or direction.shape[1] != x.shape[1]:
        return best
    identity = IDENTITY if direction.shape == x.shape else Backward("resampling", resampling(stage, key, view, rng))
    if (identity_gain := gain(identity)) > CLEARLY_BETTER * best_gain:
        best, best_gain = identity, identity_gain
    elif is_true:
        # A true gradient is zero in a dead zone, as below a threshold, and only a wider step shows the way out.
        wider = identity_gain >= best_gain and gain(identity, step=_WIDE_STEP) > CLEARLY_BETTER * gain(
            OWN, step=_WIDE_STEP
        )
        return identity if wider else OWN
    # A stage that keeps values in place gains about the step's size from the identity. Then no map is needed.
    if best_gain < 0.5 * TRIAL_STEP and (matrix := linear_map(stage, key, view, rng)) is not None:
        linear = Backward("linear", (matrix,))
        return linear if gain(linear) > CLEARLY_BETTER * best_gain else best
    return best
