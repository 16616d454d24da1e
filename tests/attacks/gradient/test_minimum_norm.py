"""Minimum-norm attacks come close to a linear model's exact least distance, and their successes hold."""

import copy
from dataclasses import replace

import pytest
import torch

from bench.attacks import Ball
from bench.attacks.core.ball import length
from bench.attacks.core.losses import margin
from bench.attacks.gradient.carlini_wagner import CarliniWagner
from bench.attacks.gradient.ead import EAD
from bench.attacks.gradient.fab import FAB, onto_plane
from bench.attacks.gradient.fmn import FMN
from bench.attacks.gradient.sigma_zero import SigmaZero
from bench.defenses.core.speedups import BFLOAT16
from tests.attacks.gradient.linear import SHAPE, attack, fooled, optimum, problem, to_half_space
from tests.support import accuracy, linear_model

# With the most that the mean distance may exceed the optimum by. EAD's objective is not L1 alone.
TOLERANCES = [
    (FAB(steps=20), "linf", 1.01),
    (FAB(steps=20), "l2", 1.01),
    (CarliniWagner(steps=100, searches=7), "l2", 1.02),
    (EAD(steps=100, searches=9), "l1", 1.35),
    (FMN(steps=100), "linf", 1.01),
    (FMN(steps=100), "l2", 1.01),
    (FMN(steps=100), "l1", 1.02),
    (FMN(steps=100), "l0", 1.2),
    (SigmaZero(steps=200), "l0", 1.1),
]
SHORT = [(replace(step, steps=10), norm) for step, norm, _ in TOLERANCES]
TARGETED = [CarliniWagner(steps=100, searches=5), EAD(steps=50, searches=6), FMN(steps=50)]


@pytest.mark.parametrize(("step", "norm", "tolerance"), TOLERANCES, ids=repr)
def test_close_to_the_optimum(step, norm, tolerance):
    classes = 5 if isinstance(step, FAB) else 2  # the others follow the runner-up, which need not be the nearest class
    model, _, x, y = problem(classes)
    found = attack(step, model, x, y, norm)
    excess = Ball(norm).distance(x, found) / optimum(norm, classes).amin(1)
    assert fooled(model, found, y).all()
    assert excess.min() > 0.9999
    assert excess.mean() < tolerance


@pytest.fixture
def searches(monkeypatch):
    """Pretends that there is bfloat16. Lists each FMN search as (whether it ran in it, its number of images)."""
    monkeypatch.setattr("bench.defenses.core.speedups.has_fast_bfloat16", lambda device: True)
    seen, search = [], FMN.search

    def recording(step, closest, index, ball):
        seen.append((BFLOAT16 in closest.engine.models[0].speedups, len(index)))
        search(step, closest, index, ball)

    monkeypatch.setattr(FMN, "search", recording)
    return seen


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_search_in_bfloat16_is_as_close_even_beside_the_boundary(norm, searches, monkeypatch):
    monkeypatch.setattr("bench.attacks.gradient.closest._MOST_ROUNDING", 0.02)  # this model is near the usual limit
    model, layer, x, y = copy.deepcopy(problem(2))
    normal = (layer.weight[0] - layer.weight[1]).view(x.shape[1:])
    layer.bias[y[0]] -= 0.995 * margin(layer(x.flatten(1)), y)[0]
    y = layer(x.flatten(1)).argmax(1)
    least = margin(layer(x.flatten(1)), y) / normal.norm(p={"linf": 1, "l2": 2}[norm])
    found = attack(FMN(steps=100), model, x, y, norm)
    assert searches == [(True, len(x))]
    assert fooled(model, found, y).all()
    assert (Ball(norm).distance(x, found) / least).max() < 1.02


def test_float32_takes_over_where_bfloat16_fails(searches, monkeypatch):
    monkeypatch.setattr("bench.attacks.gradient.closest._DEVIATIONS", 1e9)  # a lead that nothing reaches
    model, _, x, y = copy.deepcopy(problem(2))
    assert fooled(model, attack(FMN(steps=20), model, x, y, "l2"), y).all()
    assert searches == [(True, len(x)), (False, len(x))]


def test_logits_that_bfloat16_blurs_are_searched_in_float32(searches):
    model, layer, x, y = copy.deepcopy(problem(2))
    layer.bias += 100
    assert fooled(model, attack(FMN(steps=20), model, x, y, "l2"), y).all()
    assert searches == [(False, len(x))]


@pytest.mark.parametrize("step", TARGETED, ids=repr)
def test_targeted_attacks_reach_the_next_class(step):
    model, _, x, y = problem()
    found = attack(replace(step, targeted=True), model, x, y, step.norms[0])
    assert accuracy(model, found, (y + 1) % 5) == 100


@pytest.mark.parametrize("scale", [0.01, 1, 100])
@pytest.mark.parametrize(("kind", "norm", "tolerance"), [(CarliniWagner, "l2", 1.05), (EAD, "l1", 1.6)])
def test_the_first_round_succeeds_at_any_scale_of_the_logits(kind, norm, tolerance, scale):
    model, layer, x, y = copy.deepcopy(problem(2))
    layer.weight *= scale
    layer.bias *= scale
    found = attack(kind(steps=100, searches=1), model, x, y, norm)
    assert fooled(model, found, y).all()
    assert (Ball(norm).distance(x, found) / optimum(norm, 2).amin(1)).mean() < tolerance


def test_rounds_add_up_where_one_is_too_short_to_leave_black_and_white():
    model, layer, x, _ = problem(2)
    x = x.round()
    y = layer(x.flatten(1)).argmax(1)
    short = CarliniWagner(steps=30, step_size=0.1)  # in tanh space, a round moves 3 and the middle is 7 away
    assert not fooled(model, attack(replace(short, searches=1), model, x, y, "l2"), y).any()
    assert fooled(model, attack(short, model, x, y, "l2"), y).all()


def test_confidence_is_kept():
    model, layer, x, y = problem()
    found = attack(CarliniWagner(steps=100, searches=5, confidence=0.2), model, x, y, "l2")
    assert margin(layer(found.flatten(1)), y).tolist() == pytest.approx([-0.201] * len(x), abs=0.001)


@pytest.mark.parametrize(("step", "norm"), SHORT, ids=repr)
def test_errors_and_failures_return_the_source(step, norm):
    model, _, x, y = problem()
    assert torch.equal(attack(step, model, x, (y + 1) % 5, norm), x)
    constant, layer = linear_model(SHAPE, 2)
    layer.weight.zero_()
    assert torch.equal(attack(step, constant, x[:1], layer.bias.argmax()[None], norm), x[:1])


def test_fab_may_stop_inside_the_ball():
    model, _, x, y = problem()
    least = optimum("linf").amin(1)
    eps = least.median().item() * 1.02
    found = attack(FAB(steps=20, stop_inside=True), model, x, y, eps=eps)
    assert torch.equal(fooled(model, found, y) & (Ball().distance(x, found) <= eps), least <= eps)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_projection_onto_a_plane_matches_root_finding(norm, rng, monkeypatch):
    monkeypatch.setattr("bench.attacks.gradient.fab._CACHED_VALUES", 15 * 500)
    points = (1.4 * torch.rand(40, 500, generator=rng) - 0.2).clamp(0, 1)
    normal = torch.randn(40, 500, generator=rng) ** 3 * (torch.rand(40, 500, generator=rng) > 0.2)
    gaps = 40 * torch.randn(40, generator=rng)
    moves = onto_plane(points, normal, gaps, norm)
    cases = zip(points.double().numpy(), (normal * gaps.sign()[:, None]).double().numpy(), gaps.abs(), strict=True)
    expected = [to_half_space(point, direction, gap.item(), norm) for point, direction, gap in cases]
    assert length(moves, norm).tolist() == pytest.approx(expected, rel=1e-3)
    torch.testing.assert_close((moves * normal).sum(1), gaps, rtol=1e-3, atol=1e-4)
    furthest = points + onto_plane(points, normal, torch.full((40,), 1e9), "linf")
    torch.testing.assert_close(furthest, torch.where(normal == 0, points, (normal > 0).float()))
