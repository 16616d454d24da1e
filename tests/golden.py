"""A few numbers from each shipped defense and attack, by which a test sees that its results have changed.

After raising a `results_version`, run `python -m tests.golden`. It rewrites only the entries whose version is new.
"""

import json
from dataclasses import fields, replace
from functools import cache, partial
from pathlib import Path

import torch

from bench.api.matrices import plain_float32
from bench.attacks.auto.policy import Standing, run_stage
from bench.attacks.core import traits
from bench.attacks.core.steps import Perturb, Stage, Suite, grants_used, why_not, with_oracle
from bench.attacks.core.threat import Threat
from bench.attacks.core.view import Setting, open_view
from bench.config.builtin import BUILTIN
from bench.config.imports import load_object
from bench.config.matrix import COMMAND_LINE
from bench.defenses.anti_piracy import AntiPiracy
from bench.defenses.blockwise import Blockwise
from bench.defenses.core.architectures import ARCHITECTURES
from bench.defenses.core.recipe import Recipe
from bench.defenses.core.seeding import seeded
from bench.defenses.core.training import Training
from bench.defenses.dquant import DoubleQuantization
from bench.defenses.ensemble import Ensemble
from bench.defenses.feature_squeezing import FeatureSqueezing
from bench.defenses.passport import Passport
from bench.defenses.standard import Standard
from bench.defenses.watermark import Watermark
from bench.runner.judge import Judge
from tests.attacks.zoo import HugeLogits, Noise, Rounding
from tests.support import CPU, GREY, fashion, new_model

FILE = Path(__file__).with_name("golden.json")
SHORT = {"steps": 3, "queries": 20, "images": 8, "epochs": 1, "count": 2, "population": 4, "searches": 2, "draws": 2}
SHORT |= {"classes": 2, "max_evaluations": 8, "recovery_steps": 2, "batch_size": 8}
OWN = {
    "art": {"attack": "FastGradientMethod"},
    "margin-search": {"smoothing": True, "widening": 2},
    "steer-dither": {"steps": 1},
    "ead": {"steps": 20, "searches": 9, "beta": 1e-4},
}
# An attack meets the first of these that it applies to, unless it is about a defense of its own.
USUAL = (Standard(), Blockwise(("neg",), 2), Watermark(), Passport(), AntiPiracy(width=4), Ensemble((2, 2, 2)))
ABOUT = {
    "level-pairs": Blockwise(("ffx",)),
    "bpda": Rounding(),
    "levels": Rounding(),
    "eot": Noise(),
    "temper": HugeLogits(),
    "unwrap": HugeLogits(),
}
ABOUT |= {"inner": HugeLogits(), "features": HugeLogits(), "stand-in": Rounding()}
ABOUT |= {"steer-dither": DoubleQuantization()}
ABOUT |= {"evade": FeatureSqueezing(threshold=0.01), "detector": FeatureSqueezing()}
BALLS = {"linf": 0.1, "l2": 2, "l1": 30, "l0": 20}
THREATS = [Threat(knows=("weights", "key"), norm=norm, eps=eps) for norm, eps in BALLS.items()]


def summary(*tensors):
    """Their sizes, and their products with fixed directions. Rounding on other hardware hardly moves these."""
    numbers = []
    for tensor in tensors:
        values = tensor.detach().flatten().double()
        direction = torch.rand(len(values), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        numbers += [float(values.norm()), float(values.abs() @ direction), float(values.relu() @ direction)]
    return [float(f"{number:.6g}") for number in numbers]


def images(count=4):
    return fashion("test").take(0, count, CPU)


def of_defense(defense, rng):
    model, (x, y) = new_model(defense), images()
    member = model.members[0]
    return summary(member.preprocess(x, rng), model.logits(x, rng), member.defense.loss(member, x, y, rng))


@cache
def victim(defense):
    model = new_model(defense)
    setting = Setting(defense=model.defense, shape=GREY, classes=10, traits=traits.probe(model, images(2)[0]))
    return model, replace(setting, ancestor=shifted_stem)


def shifted_stem():
    weight = new_model(Standard()).members[0].network.body.stem[0].weight
    return {"weight": weight + 0.1 * weight.roll(1, 0)}


def of_attack(name, step, rng):
    model, setting, threat = next(
        (*victim(defense), threat)
        for defense in ([ABOUT[name]] if name in ABOUT else USUAL)
        for threat in THREATS
        if not why_not([step], victim(defense)[1], threat)
    )
    x, data = images()[0], fashion("train").head(16, CPU)
    y = model.predict(x, rng) % setting.classes  # a rejection is no label
    view = open_view(model, setting, grants_used([step], setting, threat), rng, data, lambda each, *_: new_model(each))
    if isinstance(step, Perturb):
        view = with_oracle(view, model, step, threat, len(x), rng)
        return summary(step.perturb(view, x, y, threat.ball, rng) - x)
    view = step.apply(view, step.fit(view, rng))
    logits = view.model.logits(x.requires_grad_(), rng)
    return [view.draws, *summary(logits, *torch.autograd.grad(logits.square().sum(), x, materialize_grads=True))]


def of_policy(rng):
    """The stages themselves are filed under their own versions and parameters."""
    standing, samples = Standing(torch.ones(60), torch.rand(60, generator=rng), torch.zeros(60).bool()), []

    def attack(index):
        samples.append(index)
        margin = standing.margin[index] - 0.12 * torch.rand(len(index), generator=rng)
        return (margin > 0).float(), margin

    for options in ({"repeats": 3}, {"within": 0.3}, {"spread": True}, {"only_after_gain": True}):
        run_stage(Stage("", (), share=0.05, **options), standing, attack)
    return summary(torch.cat(samples), standing.margin)


def of_training(rng):
    model = new_model(Standard())
    Training(model.members[0], fashion("train").head(32, CPU), Recipe(epochs=2, lr=0.01, batch_size=16), 0).run()
    untrained = (new_model(Standard(), architecture=each).logits(images(2)[0], rng) for each in ARCHITECTURES.values())
    return summary(model.logits(images()[0], rng), *untrained)


def of_judge(rng):
    model, x = new_model(Noise()), images(16)[0]
    outcomes = Judge(model=model, random=True, batch=8, stream=(0,)).score(x, model.predict(x, rng))
    return summary(*(torch.tensor(outcomes[name]) for name in ("hits", "selection")))


def of_probe(rng):
    found = (vars(victim(defense)[1].traits).values() for defense in (Standard(), *ABOUT.values()))
    return [len(value) if isinstance(value, str) else int(value) for values in found for value in values]


def cases():
    """By name, the version and the function that gives the numbers."""
    found = {
        "training": (Training.results_version, of_training),
        "judge": (Judge.results_version, of_judge),
        "probe": (traits.RESULTS_VERSION, of_probe),
    }
    for name, use in BUILTIN["defenses"].items():
        defense = load_object(use, COMMAND_LINE)()
        found[f"defense {name}"] = defense.results_version, partial(of_defense, defense)
    for name, use in BUILTIN["attacks"].items():
        kind = load_object(use, COMMAND_LINE)
        step = kind(**{each.name: SHORT[each.name] for each in fields(kind) if each.name in SHORT} | OWN.get(name, {}))
        numbers = of_policy if isinstance(step, Suite) else partial(of_attack, name, step)
        found[f"attack {name}"] = step.results_version, numbers
    return found


def measure(function):
    with plain_float32(True), seeded(CPU, "golden") as rng:
        return function(rng)


if __name__ == "__main__":
    old = json.loads(FILE.read_text()) if FILE.exists() else {}
    lines = []
    for name, (version, function) in cases().items():
        entry = old[name] if name in old and old[name][0] == version else [version, measure(function)]
        lines.append(f"{json.dumps(name)}: {json.dumps(entry)}")
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
