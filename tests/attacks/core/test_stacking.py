"""Draws share a pass only where that leaves their mean as good as that of separate passes."""

from dataclasses import dataclass, replace

import pytest
import torch

from bench.api.matrices import plain_float32
from bench.attacks.core.engine import Engine
from bench.attacks.core.losses import cross_entropy
from bench.attacks.core.stacking import draws_are_independent
from bench.attacks.core.threat import Threat
from bench.attacks.gradient.pgd import PGD
from bench.defenses import Defense
from bench.defenses.bart import BaRT
from bench.defenses.standard import Standard
from tests.attacks.rigs import behind, generator, view_for
from tests.attacks.zoo import Noise, RandomShift

DRAWS = 20


@dataclass(frozen=True)
class SharedNoise(Defense):
    def transform(self, x, key, rng):
        return x + 0.1 * torch.randn(x.shape[1:], generator=rng)


@dataclass(frozen=True)
class NoisyShift(Defense):
    def transform(self, x, key, rng):
        return RandomShift().transform(x + 0.3 * torch.randn(x.shape, generator=rng), key, rng)


@pytest.fixture
def engine_for(trained, batch):
    def make(defense, draws=DRAWS, size=128):
        view = view_for(PGD(), behind(defense, trained(Standard())), batch[0], Threat(knows=("weights",), eps=0.1))
        return Engine(replace(view, draws=draws, batch=size), generator(draws), "exact")

    return make


@pytest.mark.parametrize(
    ("defense", "stacks"),
    [(Noise(), True), (BaRT(k=3), True), (RandomShift(), False), (SharedNoise(), False), (NoisyShift(), False)],
    ids=lambda each: type(each).__name__,
)
def test_only_draws_that_are_made_for_each_image_share_a_pass(defense, stacks, engine_for, batch):
    engine = engine_for(defense)
    engine.gradient(batch[0][:4], cross_entropy, batch[1][:4])
    assert ("stacked-draws" in engine.view.notes.speedups) == stacks


@pytest.mark.parametrize("size", [128, 13])
def test_the_mean_is_as_near_the_true_one_as_with_separate_passes(size, engine_for, batch):
    x, y = batch[0][:4], batch[1][:4]

    def errors(engine):
        return sum((engine.gradient(x, cross_entropy, y).gradient - truth).square().sum() for _ in range(20))

    with plain_float32(True):
        truth, separate = engine_for(Noise(), 400).gradient(x, cross_entropy, y).gradient, engine_for(Noise())
    together = engine_for(Noise(), size=size)
    assert 0.7 < errors(together) / errors(separate) < 1.4
    assert "stacked-draws" in set(together.view.notes.speedups) - set(separate.view.notes.speedups)
    assert together.view.notes.gradient_passes == separate.view.notes.gradient_passes + 8 * 8  # with the check


def test_copies_that_differ_by_rounding_alone_are_no_evidence():
    gradient, rounding = torch.randn(1, 3, 8, 8), 1e-6 * torch.randn(8, 3, 8, 8)
    assert not draws_are_independent(lambda: gradient + rounding)
