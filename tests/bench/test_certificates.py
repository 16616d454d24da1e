"""Certificates and repeated submissions, on linear models, whose true radii and error rates are known."""

import math
from dataclasses import dataclass

import pytest
import torch
from click.testing import CliRunner
from scipy import stats

import bench
from bench import Certificate, Defense, Threat, reject
from bench.attacks.auto import Auto
from bench.attacks.gradient.fmn import FMN
from bench.attacks.gradient.pgd import PGD
from bench.attacks.query.noise import UniformNoise
from bench.cli import main
from bench.defenses.smoothing import Smoothing
from bench.scoring.certificates import covering_radius
from tests.attacks.rigs import Careless, generator, linear_case


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def evaluate(defense, eps, norm="l2", attack=None, count=40):
    model, x, y, _ = linear_case(count)
    threat, attack = Threat(knows=("weights",), norm=norm, eps=eps), attack or PGD(steps=20)
    return bench.evaluate(model.members[0].network.body, x, y, defense=defense, threat=threat, attacks=attack).iloc[-1]


def percent(images):
    return pytest.approx(100 * images.float().mean().item())


@dataclass(frozen=True)
class Exact(Defense):
    factor: float = 1.0
    confidence: float = 1.0

    def certify(self, model, x, rng):
        logits, weight = model.logits(x, rng)[0], model.members[0].network.body[1].weight
        radius = logits.diff()[:, 0].abs() / weight.diff(dim=0).norm()
        return Certificate(logits.argmax(1), self.factor * radius, "l2", self.confidence)


def test_an_exact_certificate_meets_the_attack():
    distances = linear_case(40, norm="l2")[3]
    row = evaluate(Exact(), 0.08)
    assert 0 < row["certified_acc"] < 100 and row["certified_confidence"] == 100
    assert row["certified_acc"] == percent(distances > 0.08) == row["robust_acc"]


def test_an_attack_that_ends_on_the_boundary_refutes_no_exact_certificate():
    assert evaluate(Exact(), None, attack=FMN(steps=50))["status"] == "done"


def test_an_l2_certificate_covers_the_linf_ball_inside_it():
    row = evaluate(Exact(), 0.005, "linf")
    assert row["certified_acc"] == percent(linear_case(40, norm="l2")[3] > 0.005 * math.sqrt(300))
    assert 0 < row["certified_acc"] <= row["robust_acc"]


@pytest.mark.parametrize("norm", ["linf", "l2", "l1", "l0"])
@pytest.mark.parametrize("certified", ["linf", "l2", "l1", "l0"])
def test_a_covering_radius_is_that_of_the_balls_furthest_point(norm, certified):
    orders, eps = {"linf": torch.inf, "l2": 2, "l1": 1, "l0": 0}, 3 if norm == "l0" else 0.3
    corners = torch.ones(12, 12).tril()  # a change of 1 in the first few values
    sizes = corners.norm(p=orders[norm], dim=1)
    changes = corners[sizes <= eps] if norm == "l0" else eps * corners / sizes[:, None]
    furthest = changes.norm(p=orders[certified], dim=1).max().item()
    assert covering_radius(norm, eps, certified, 12) == pytest.approx(furthest)


@pytest.mark.parametrize(("eps", "attack"), [(0.08, None), (None, FMN(steps=50))])
def test_an_attack_that_beats_a_certain_certificate_fails_the_row(eps, attack):
    row = evaluate(Exact(1.5), eps, attack=attack)
    assert row["status"] == "failed" and "the certificate is wrong: test image" in row["reason"]
    assert not row["ranked"] and math.isnan(row["certified_acc"])


def test_a_statistical_certificate_that_fails_too_often_is_flagged():
    wrong, right = (evaluate(Exact(factor, 0.999), 0.08) for factor in (3, 1))
    assert wrong["status"] == "done" and "certificate-beaten" in wrong["flags"]
    assert "certificate-beaten" not in right["flags"]


def test_smoothing_a_linear_model_certifies_nearly_the_distance_to_its_boundary():
    """Cohen et al., proposition 4: with endless draws the two are equal."""
    model, x, y, distances = linear_case(12, (1, 4, 4), norm="l2")
    found = Smoothing(sigma=0.15, certify_draws=50_000).certify(model, x, generator())
    clear = distances > 0.01
    assert clear.sum() > 8 and torch.equal(found.labels[clear], y[clear])
    assert (found.radius <= distances).all() and (found.radius > 0.95 * distances - 0.005).all()


def test_a_unanimous_vote_gets_the_largest_radius():
    model, x, *_ = linear_case(2)
    largest = 1e-5 * torch.special.ndtri(torch.tensor(0.001 ** (1 / 1000))).item()
    assert Smoothing(sigma=1e-5).certify(model, x, generator()).radius.tolist() == pytest.approx([largest] * 2, 1e-3)


def test_smoothing_abstains_as_the_binomial_test_says():
    """On the boundary the votes are coin flips, and 13 of 16 are needed."""
    model, x, *_ = linear_case(2, (1, 4, 4))
    labels = bench.Model.build(Smoothing(), [model.members[0].network], (1, 4, 4), bytes(32)).predict(
        x.mean(0).repeat(4000, 1, 1, 1), generator()
    )
    answered = 2 * sum(math.comb(16, votes) for votes in range(13, 17)) / 2**16
    assert (labels < 2).float().mean().item() == pytest.approx(answered, abs=0.007)


def test_smoothings_bounds_enclose_the_truth():
    row, distances = evaluate(Smoothing(sigma=0.04), 0.06, count=20), linear_case(20, norm="l2")[3]
    assert 0 < row["certified_acc"] <= 100 * (distances > 0.06).float().mean() + 1e-4
    assert row["certified_acc"] <= row["robust_acc"] and row["certified_confidence"] == pytest.approx(99.9)


def best_against_smoothing(distances, sigma, eps):
    """The robust accuracy that a step straight at a linear boundary leaves. An answer takes 13 of the 16 votes."""
    right, wrong = (stats.binom.sf(12, 16, stats.norm.cdf(side / sigma)) for side in (distances, eps - distances))
    return 100 * right.clip(max=1 - wrong).mean()


@pytest.mark.full
def test_auto_meets_the_best_attack_on_smoothing_whose_abstentions_are_no_hidden_detector():
    row = evaluate(Smoothing(sigma=0.04), 0.1, attack=Auto(steps=15, draws=2, queries=10), count=20)
    best = best_against_smoothing(linear_case(20, norm="l2")[3].numpy(), 0.04, 0.1)
    assert row["robust_acc"] == pytest.approx(best, abs=3) and best < row["clean_acc"] - 6
    assert row["ranked"], row["flags"]


def test_twenty_submissions_compound_a_random_error():
    row = evaluate(Careless(), 1e-6, attack=UniformNoise(), count=400)
    assert row["robust_acc"] == pytest.approx(90, abs=2)
    assert row["repeated_acc"] == pytest.approx(100 * 0.9**20, abs=4)
    assert math.isnan(evaluate(Exact(), 0.08)["repeated_acc"])


@dataclass(frozen=True)
class Moody(Defense):
    def logits(self, network, x, key, rng):
        return reject(network(x), torch.rand(len(x), generator=rng), above=0.9)


def test_a_rejection_among_twenty_submissions_is_no_win():
    row = evaluate(Moody(), 1e-6, attack=UniformNoise(), count=100)
    assert row["rejected"] == pytest.approx(10, abs=2)
    assert row["repeated_acc"] == pytest.approx(row["robust_acc"]) == pytest.approx(100 - row["rejected"])


@pytest.mark.full
def test_certificates_resume_and_reach_the_curves(tiny):
    tiny.defend("smoothing", sigma=0.12, certify_draws=100)
    tiny.add("threats", near={"knows": ["weights"], "norm": "l2", "eps": [0.02, 0.1]})
    tiny.plan(threats={"near": ["pgd"]}, samples=10)
    tiny.run()
    tiny.plan(samples=20)
    table = tiny.run().query("attack == 'worst-case'")
    tiny.run("at once")
    tiny.assert_same(".", "at once")
    assert table["certified_acc"].iloc[0] > table["certified_acc"].iloc[1] > 0
    assert CliRunner().invoke(main, ["report", "--out", str(tiny.folder)]).exit_code == 0
    page = (tiny.folder / "reports/study.html").read_text()
    assert all(words in page for words in ("mine, certified", "Certified", "20 tries", "99.9% confidence"))
