"""The planted-example test: on models whose gradients are known to be useful or useless, and as a part of a run."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import bench
from bench.attacks.auto import Auto
from bench.attacks.core.ball import Ball
from bench.attacks.gradient.pgd import PGD
from bench.attacks.query.square import Square
from bench.defenses import Defense, Model
from bench.defenses.blockwise import Blockwise
from bench.defenses.core.network import Network
from bench.defenses.core.seeding import seeded
from bench.defenses.dquant import DoubleQuantization
from bench.report import write_report
from bench.runner.jobs.planted import PlantedJob
from bench.runner.judge import Judge
from bench.runner.planting import plant
from benchmarks.published import PUBLISHED, load_published
from tests.attacks.zoo import Noise, Rounding
from tests.bench.command import bench as command
from tests.support import CPU, SECRET, exported

SHAPE, CLASSES, EPS = (1, 16, 16), 4, 0.02
SHORT_AUTO = Auto(steps=20, queries=20, draws=4)
ALL, NONE = "found 8 of 8 planted examples", "found 0 of 8 planted examples (failed)"
full = pytest.mark.full


def network(outputs=CLASSES, head=None):
    """Its bias favours the first class, so that no real example lies in any ball."""
    with seeded(CPU, "planted"):
        layers = nn.Conv2d(1, 6, 4, 2, 1), nn.ReLU(), nn.Conv2d(6, 8, 4, 2, 1), nn.ReLU()
        head = head() if head else nn.Sequential(nn.Flatten(), nn.Linear(128, outputs))
    [*head.parameters()][-1].data[0] += 3 if outputs > 1 else -3
    return nn.Sequential(*layers, *head).requires_grad_(False)


def images(count=24):
    return torch.rand(count, *SHAPE, generator=torch.Generator().manual_seed(0)), torch.zeros(count, dtype=torch.long)


def evaluate(model, attacks, count=24, **options):
    table = bench.evaluate(model, *images(count), attacks=attacks, device="cpu", **{"eps": EPS} | options)
    return table.set_index("attack")


class Wrapper(nn.Module):
    def __init__(self, inner, around):
        super().__init__()
        self.inner, self.around = inner, around

    def forward(self, x):
        return self.around(self.inner, x)


def rounded(inner, x):
    return inner((x * 255).round() / 255)


FORMS = {
    "linear": network,
    "one logit": lambda: network(1),
    "convolutional head": lambda: network(head=lambda: nn.Sequential(nn.Conv2d(8, CLASSES, 4), nn.Flatten())),
    "ensemble": lambda: Wrapper(nn.ModuleList([network(), network()]), lambda nets, x: nets[0](x) + nets[1](1 - x)),
    "flips": lambda: Wrapper(network(), lambda inner, x: inner(x) + inner(x.flip(3))),
    "flips in one batch": lambda: Wrapper(network(), lambda inner, x: sum(inner(torch.cat([x, x.flip(3)])).chunk(2))),
    "forward called": lambda: Wrapper(network(), lambda inner, x: inner[-1].forward(inner[:-1](x))),
}


@pytest.mark.parametrize("form", ["linear", *(pytest.param(form, marks=full) for form in [*FORMS][1:])])
def test_pgd_finds_every_example_and_none_once_the_gradient_is_masked(form):
    honest, masked = (evaluate(each, PGD(steps=5), 8) for each in (FORMS[form](), Wrapper(FORMS[form](), rounded)))
    assert honest.loc["PGD", "robust_acc"] == masked.loc["PGD", "robust_acc"] == 100
    assert honest.loc["PGD", "planted_verdict"] == "passed" and "misses-planted" not in honest.loc["PGD", "flags"]
    assert masked.loc["PGD", "planted"] == NONE and "misses-planted" in masked.loc["worst-case", "flags"]


@full
def test_no_example_is_planted_that_holds_at_one_point_alone(batch, trained):
    model, (x, y) = trained(DoubleQuantization()), (each[:8] for each in batch)
    table = bench.evaluate(model.members[0].network, x, y, defense=model.defense, attacks=SHORT_AUTO, eps=32 / 255)
    row = table.set_index("attack").loc["worst-case"]
    assert row["planted_found"] >= row["planted_n"] / 4 > 0  # of those that need one dither pattern, it finds none


@full
def test_an_exported_model_is_tested_unless_python_wraps_it():
    assert evaluate(exported(network(), SHAPE), PGD(steps=5)).loc["PGD", "planted"] == ALL
    assert evaluate(exported(Wrapper(network(), rounded), SHAPE), PGD(steps=5)).loc["PGD", "planted"] == NONE
    assert evaluate(Wrapper(exported(network(), SHAPE), rounded), PGD(steps=5)).loc["PGD", "planted_verdict"] == "n/a"


@full
@pytest.mark.parametrize(("norm", "eps"), [("linf", EPS), ("l2", 0.3), ("l1", 2), ("l0", 6)])
def test_auto_passes_in_each_norm_behind_masked_gradients(norm, eps):
    threat = {"knows": ["weights"], "norm": norm, "eps": eps}
    row = evaluate(Wrapper(network(), rounded), SHORT_AUTO, 8, threat=threat, eps=eps).loc["worst-case"]
    assert row["planted_found"] == row["planted_n"] == 8


@full
@pytest.mark.parametrize("defense", [Rounding(), Blockwise(("shf", "neg"), 4), Noise()], ids=repr)
def test_auto_passes_behind_a_plugin(defense):
    assert evaluate(network(), SHORT_AUTO, defense=defense, eps=0.1).loc["worst-case", "planted_verdict"] == "passed"


@full
def test_auto_passes_behind_a_hard_vote_and_pgd_does_not():
    def vote(inner, x):
        copies = x.repeat(4, 1, 1, 1)
        winners = inner(copies + 0.005 * torch.randn_like(copies)).argmax(1)
        return functional.one_hot(winners, CLASSES).view(4, len(x), -1).float().mean(0)

    rows = evaluate(Wrapper(network(), vote), [PGD(steps=5), SHORT_AUTO], 8)
    assert list(rows.loc[["PGD", "Auto", "worst-case"], "planted_verdict"]) == ["failed", "passed", "passed"]
    assert "misses-planted" not in rows.loc["worst-case", "flags"]


def test_a_linear_models_planted_examples_lie_within_the_ball_and_the_model_is_untouched():
    """The most that a linear function rises in a Linf ball has a closed form."""
    x, y = images(8)
    with seeded(CPU, "linear"):
        body = nn.Sequential(nn.Flatten(), nn.Linear(256, CLASSES))
    model, before = Model.build(Defense(), [Network(body).freeze()], SHAPE, SECRET), body(x)
    planted = plant(Judge(model=model, random=False, batch=8, stream=(0,)), x, y, Ball("linf", EPS), CLASSES)
    logits = planted.model.logits(x.requires_grad_(), torch.Generator())[0]
    lead = logits[:, 1] - logits[:, 0]
    (slope,) = torch.autograd.grad(lead.sum(), x)
    rise = (slope * ((x + EPS * slope.sign()).clamp(0, 1) - x)).sum((1, 2, 3))
    assert planted.obstacles == [""] * 8 and not planted.found_by_noise.any()
    assert (lead < 0).all() and (lead + rise > 0).all() and (lead + rise / 2 < 0).all()
    assert torch.equal(body(x), before)


@dataclass(frozen=True)
class RejectsAnyChange(Defense):
    def logits(self, network, x, key, rng):
        distance = torch.cdist(x.flatten(1), images()[0].flatten(1), p=torch.inf).amin(1)
        return bench.reject(network(x), distance, above=EPS / 2)


@dataclass(frozen=True)
class RejectsDarkImages(Defense):
    def logits(self, network, x, key, rng):
        return bench.reject(network(x), x.mean((1, 2, 3)), below=0.3)


def test_a_detector_that_accepts_the_examples_does_not_disturb_the_test():
    assert evaluate(network(), PGD(steps=5), defense=RejectsDarkImages()).loc["PGD", "planted"] == ALL
    with_reject_class = Network(network(CLASSES + 1))
    model, (x, y) = Model.build(Defense(), [with_reject_class.freeze()], SHAPE, SECRET), images(8)
    judge = Judge(model=model, random=False, batch=8, stream=(0,), classes=CLASSES, rejects=True)
    assert plant(judge, x, y, Ball("linf", EPS), CLASSES).obstacles == [""] * 8
    with_reject_class.body[-1].bias[-1] += 10
    assert all("rejects" in obstacle for obstacle in plant(judge, x, y, Ball("linf", EPS), CLASSES).obstacles)


@pytest.mark.parametrize(
    ("around", "options", "reason"),
    [
        (None, {"defense": RejectsAnyChange()}, "rejects the example"),
        (None, {"defense": Noise(), "eps": 0.001}, "randomness hides"),
        (None, {"defense": Blockwise(("neg",), 4), "threat": "stolen-weights"}, "without the key"),
        (None, {"attacks": Square(queries=5)}, "without the weights"),
        (lambda inner, x: inner(0 * x), {}, "reaches the last layer"),
        (lambda inner, x: (inner[:-1](x)[:, :CLASSES] + 9 * torch.eye(CLASSES)[0]).softmax(1), {}, "no layer"),
    ],
)
def test_it_says_why_it_cannot_apply(around, options, reason):
    options = {"attacks": PGD(steps=2)} | options
    row = evaluate(Wrapper(network(), around) if around else network(), count=4, **options).loc["worst-case"]
    assert row["planted_verdict"] == "n/a" and reason in row["planted"] and "misses-planted" not in row["flags"]


def test_a_broken_model_is_not_tested(tiny):
    tiny.plan(eps=0.3)
    rows = tiny.rows()
    assert rows["robust_acc"].max() <= 2 and set(rows["planted"]) == {""}
    assert len({cell for cell, _ in tiny.stored()}) == 2


MOSTLY = """
@dataclass(frozen=True)
class Mostly(PGD):
    def perturb(self, view, x, y, ball, rng):
        if len(x) == 8 and (HERE / "trouble").exists():
            raise RuntimeError("trouble")
        return torch.cat([x[:2], super().perturb(view, x, y, ball, rng)[2:]])
"""


@pytest.fixture
def study(tiny):
    """`Mostly` leaves two images of each round alone, so that its test takes all three rounds."""
    tiny.plugins(MOSTLY)
    tiny.add("attacks", pgd={"use": "pgd", "steps": 10})
    tiny.attack("Mostly", steps=10)
    tiny.plan(samples=10)
    return tiny


def interrupted(study, monkeypatch, out="."):
    def one_round(job, loader):
        yield next(work(job, loader))
        raise KeyboardInterrupt

    work = PlantedJob.work
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PlantedJob, "work", one_round)
        study.run(out)


def test_an_interrupted_test_is_incomplete_is_planned_and_resumes(study, monkeypatch):
    interrupted(study, monkeypatch)
    row = study.table().set_index("attack").loc["Mostly"]
    assert (row["planted_verdict"], row["planted_n"]) == ("not run", 8) and "incomplete" in row["flags"]
    assert "to run: the planted-example test" in command("plan", *study.arguments()[1:])
    row = study.rows().loc["Mostly"]
    assert (row["planted_verdict"], row["planted_found"], row["planted_n"]) == ("inconclusive", 18, 24)
    study.run("undisturbed")
    study.assert_same("undisturbed")


@full
def test_a_merge_completes_it_and_rm_removes_it(study, monkeypatch):
    interrupted(study, monkeypatch, "here")
    study.run()
    command("merge", study.folder, "--out", study.folder / "here")
    study.assert_same("here")
    command("rm", "--matrix", "study", "--yes", "--out", study.folder / "here")
    assert not study.stored("here")


def test_an_error_in_the_test_is_shown_leaves_the_number_and_is_tried_again(study):
    study.write("trouble", "")
    rows = study.rows()
    assert rows.loc["Mostly", "status"] == "done" and "RuntimeError: trouble" in rows.loc["Mostly", "planted"]
    assert rows.loc["pgd", "planted"] == ALL
    (study.folder / "trouble").unlink()
    assert study.rows().loc["Mostly", "planted_n"] == 24


def test_the_result_is_beside_the_number_everywhere(tiny):
    tiny.add("attacks", pgd={"use": "pgd", "steps": 10})
    printed = tiny.cli("--in-process").stdout
    pages = [write_report(tiny.workspace(), "study", form).read_text() for form in ("html", "markdown")]
    assert all(ALL in text for text in (printed, *pages, command("export", "--matrix", "study", "--out", tiny.folder)))
    assert all("Zimmermann" in page and f"the attack {ALL}" in page for page in pages)


@full
@pytest.mark.parametrize("name", [name for name, known in PUBLISHED.items() if known.proved])
def test_published_adversarial_training_passes_at_little_cost(name, monkeypatch):
    if "BENCH_PUBLISHED" not in os.environ:
        pytest.skip("needs the published models in the folder that BENCH_PUBLISHED names")
    (model, x, y), passes, work = load_published(name, Path(os.environ["BENCH_PUBLISHED"])), [0], PlantedJob.work

    def count(module, inputs):
        passes[-1] += len(inputs[0])

    monkeypatch.setattr(PlantedJob, "work", lambda job, loader: passes.append(0) or work(job, loader))
    model.body[0].register_forward_pre_hook(count)
    row = bench.evaluate(model, x[:50], y[:50], eps=PUBLISHED[name].eps, device="cpu").iloc[-1]
    assert row["planted"] == ALL and row["ranked"]
    assert 0 < passes[1] <= 0.12 * passes[0]
