"""One model and its images: runs any contestant on them, times it, and judges what it returns."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from attacks.core.ball import Ball
from attacks.core.steps import with_oracle
from attacks.core.threat import Threat
from attacks.core.traits import Traits
from attacks.core.view import Setting, View, open_view
from bench.datasets.arrays import FashionSample
from bench.datasets.cifar import Cifar10
from benchmarks.cases import Case
from benchmarks.peers import PEERS
from defenses.blockwise import Blockwise
from defenses.core.architectures import resnet20, small
from defenses.core.model import Classifier, Model
from defenses.core.network import Network, full_float32
from defenses.core.recipe import Recipe
from defenses.core.seeding import seeded
from defenses.core.training import Training
from defenses.standard import Standard

OURS = "ours"
_MOST_REPEATS = 3
_REPEAT_WITHIN = 2.0  # seconds; a short run is mostly noise, so it is timed again
# Peers stop on the boundary of their own rounding, TF32's on a GPU. To call that a failure would flatter us, so a
# minimum-norm result counts, at its own length, if it works when this many times as long.
_ALLOWANCE = 1.01


@dataclass(frozen=True)
class Measurement:
    seconds: float  # the fastest run
    first_seconds: float  # the first after the warm-up, which still meets new batch shapes
    strength: float  # robust accuracy in percent, or the median distance; lower is stronger
    invalid: int  # images outside the box or the ball, which count as failures
    marginal: int  # minimum-norm results that need the judge's allowance


class _Plain(nn.Module):
    """A classifier as a peer's user would pass it: frozen, in float32, and otherwise untuned."""

    def __init__(self, classifier: Classifier, rng: torch.Generator) -> None:
        super().__init__()
        self.network, self.classifier, self.rng = classifier.network, classifier, rng

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(x, self.rng)


class Arena:
    """A CIFAR-10 ResNet-20 with the given weights, or else a small model trained here on the fashion sample."""

    def __init__(self, weights: Path | None, data_folder: Path, samples: int, device: torch.device) -> None:
        data = (Cifar10() if weights else FashionSample()).load(data_folder)
        classes = len(data.classes)
        self.device = device
        self.x, self.y = data.test.take(0, samples, device)
        with seeded(device, "weights"):
            body = (resnet20 if weights else small)(data.shape, classes)
        self.network = Network(body, data.mean, data.std).to(device)
        if weights:
            self.network.load_state_dict(load_file(weights))
        elif data.train:
            recipe = Recipe(epochs=3, lr=0.05, crop_padding=0)
            Training(Classifier(Standard(), self.network), data.train, recipe, seed=0).run()
        model = Model.build(Standard(), [self.network.freeze()], data.shape, bytes(32))
        setting = Setting(defense=model.defense, shape=data.shape, classes=classes, traits=Traits())
        self._white_box = open_view(model, setting, frozenset({"weights"}), torch.Generator(device))
        # These weights are those of a shuffling defense whose true key is the identity; any other key is wrong.
        guess = Model.build(Blockwise(), [self.network], data.shape, bytes(32))
        self._wrong_key = replace(self._white_box.believing([guess]), defense=guess.defense, traits=Traits(keyed=True))

    def half_eps(self, case: Case) -> float:
        """The median distance to an error, to two digits."""
        found = self._attack(OURS, Case(attack="fmn", norm=case.norm, steps=30), 256)
        distances = self._distances(Ball(case.norm), found)[0]
        return float(f"{distances.median().item():.2g}")

    def measure(self, contestant: str, case: Case, count: int) -> Measurement:
        """Attack the first `count` images, after a short run that loads libraries and warms caches."""
        self._attack(contestant, replace(case, steps=10, searches=1, queries=10), count)
        seconds, found = self._timed(lambda: self._attack(contestant, case, count))
        times = [seconds]
        while len(times) < _MOST_REPEATS and sum(times) < _REPEAT_WITHIN:
            times.append(self._timed(lambda: self._attack(contestant, case, count))[0])
        distances, invalid, marginal = self._distances(_ball(case), found)
        if case.eps is None:
            attacked = distances[distances > 0]
            strength = attacked.median().item() if len(attacked) else math.nan
        else:
            strength = 100 * distances.isinf().double().mean().item()
        return Measurement(min(times), seconds, strength, invalid, marginal)

    def _attack(self, contestant: str, case: Case, count: int) -> Tensor:
        view: View = self._wrong_key if case.wrong_key else self._white_box
        x, y = self.x[:count].clone(), self.y[:count].clone()
        with seeded(self.device, "benchmark") as rng:
            if contestant == OURS:
                attack, threat = case.ours(), Threat(knows=("weights", "key"))
                return attack.perturb(
                    with_oracle(view, view.model, attack, threat, len(x), rng), x, y, _ball(case), rng
                )
            model = _Plain(view.model.members[0], rng).eval()
            batches = zip(x.split(view.batch), y.split(view.batch), strict=True)
            return torch.cat([PEERS[contestant].run(case, model, *batch).detach() for batch in batches])

    def _timed(self, work: Callable[[], Tensor]) -> tuple[float, Tensor]:
        self._wait()
        started = time.perf_counter()
        found = work()
        self._wait()
        return time.perf_counter() - started, found

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _distances(self, ball: Ball, found: Tensor) -> tuple[Tensor, int, int]:
        """Per image: 0 if it was wrong before, infinite if the attack failed. Then the invalid and marginal counts."""
        x, y = self.x[: len(found)], self.y[: len(found)]
        distances = ball.distance(x, found)
        # Peers round in float32, and get the benefit of that. A NaN fails both tests.
        valid = ((found >= -1e-6) & (found <= 1 + 1e-6)).all((1, 2, 3)) & ball.contains(distances * (1 - 1e-5))
        fooled = valid & (self._labels(found) != y)
        marginal = torch.zeros_like(fooled)
        if ball.eps is None:
            marginal = valid & ~fooled & (self._labels(x.lerp(found, _ALLOWANCE).clamp(0, 1)) != y)
        distances = distances.masked_fill(~(fooled | marginal), math.inf).masked_fill(self._labels(x) != y, 0)
        return distances, int((~valid).sum()), int(marginal.sum())

    @torch.no_grad()
    def _labels(self, images: Tensor) -> Tensor:
        with full_float32():
            return torch.cat([self.network(part).argmax(1) for part in images.split(self._white_box.batch)])


def _ball(case: Case) -> Ball:
    return Ball(case.norm, None if case.eps is None else case.radius)
