"""Timing a model on a few images, and guessing how many would survive an attack."""

import time
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bench.attacks.core.engine import Engine
from bench.attacks.core.losses import cross_entropy
from bench.attacks.core.threat import Threat
from bench.attacks.core.traits import probe
from bench.attacks.core.view import View, open_view
from bench.attacks.gradient.pgd import PGD
from bench.config.models import ModelSpec, NetworkSpec
from bench.defenses.core.model import Classifier, Model
from bench.defenses.core.seeding import seeded
from bench.defenses.standard import Standard
from bench.models.inputs import measured_inputs
from bench.models.loader import ModelLoader
from bench.models.substitutes import fits
from bench.observations import Traits
from bench.runner.jobs.base import PLUGIN_ERRORS
from bench.runner.jobs.examine import PROBE_IMAGES, probe_rejection
from bench.runner.jobs.invariance import is_unmoved
from bench.runner.jobs.measures import seconds_per_image

_PASS_SECONDS = 0.1
_TRAINING_PASS = 1.2  # in gradients for the input alone
_TRIAL = PGD(steps=10)
# The shares of images that survived `auto` on the shipped defenses.
_IF_TRAINED_ON_ATTACKS, _IF_RANDOM = 0.4, 0.3


class Seconds(NamedTuple):
    """For one image."""

    forward: float  # in plain float32
    gradient: float  # with the attacks' speed-ups

    def plus(self, other: "Seconds", times: float) -> "Seconds":
        return Seconds(*(max(own + times * more, 0) for own, more in zip(self, other, strict=True)))

    @property
    def training(self) -> float:
        return _TRAINING_PASS * self.gradient


@dataclass(frozen=True, kw_only=True)
class Pace:
    model: Seconds
    network: Seconds  # of one network, without the defense
    training: float  # of one member, per image
    overhead: float = 0  # of each pass, in images
    survivors: float = 0  # the share that is likely to survive an attack that works
    tried: dict[Threat, float | None] = field(default_factory=dict)  # that share, where a trial could tell


@dataclass
class Timer:
    """Probing a large network takes seconds. So a defense that the run trains is examined in front of `small`, and
    each network is timed once, alone.
    """

    loader: ModelLoader
    _networks: dict[tuple[object, ...], Seconds] = field(default_factory=dict)

    def examine(self, spec: ModelSpec, threats: Collection[Threat]) -> tuple[Traits, Pace]:
        loader, dataset = self.loader, self.loader.dataset(spec)
        small = NetworkSpec(network="small", place=spec.network.place)
        loader.check_networks(spec)
        is_swapped = self._can_swap(spec, small)
        defense = loader.defense(spec)
        model = loader.untrained(spec, small, defense) if is_swapped else loader.model(spec, allow_untrained=True)
        x, y = dataset.test.take(0, PROBE_IMAGES, loader.device)
        traits = replace(probe(model, x), rejects=probe_rejection(spec, model, dataset, x, PROBE_IMAGES))
        view = self._view(spec, model, traits)
        passes = sum(_passes(each, each, x[:2])[0] for each in model.members)
        seconds = self._time(spec, view)
        if is_swapped:
            network = self._network(spec, spec.network)
            seconds = seconds.plus(self._network(spec, small), -passes).plus(network, passes)
        else:
            network = Seconds(0, 0).plus(seconds, 1 / passes)
        first = model.members[0]
        in_loss, attacks = _passes(first, lambda x, rng: first.defense.loss(first, x, y[:2], rng), x[:2])
        transform = seconds.plus(network, -passes).forward / passes
        return traits, Pace(
            model=seconds,
            network=network,
            training=in_loss * network.training + transform,
            overhead=self._overhead(view),
            survivors=_IF_RANDOM if traits.random else _IF_TRAINED_ON_ATTACKS if attacks else 0,
            tried={threat: self._survivors(spec, view, threat) for threat in threats if threat.eps},
        )

    def _can_swap(self, spec: ModelSpec, small: NetworkSpec) -> bool:
        """A user's network may hold a defense of its own, and given weights can be attacked."""
        dataset, defense = self.loader.dataset(spec), self.loader.defense(spec)
        if spec.origin.checkpoints or spec.network.is_custom or not fits(defense, small, dataset):
            return False
        return all(measured_inputs(each, dataset).body_shape == dataset.shape for each in defense.members())

    def _network(self, spec: ModelSpec, network: NetworkSpec) -> Seconds:
        if (key := (network.label, self.loader.dataset(spec).shape)) not in self._networks:
            model = self.loader.untrained(spec, network, Standard())
            self._networks[key] = self._time(spec, self._view(spec, model, Traits()))
        return self._networks[key]

    def _view(self, spec: ModelSpec, model: Model, traits: Traits) -> View:
        setting = self.loader.setting(spec, model.defense, traits)
        with seeded(self.loader.device, "timing") as rng:
            return open_view(model, setting, frozenset({"weights", "key"}), rng)

    def _overhead(self, view: View) -> float:
        return view.batch / 16

    def _time(self, spec: ModelSpec, view: View) -> Seconds:
        """On a whole batch, or on as many images as a slow model takes in a moment."""
        test = self.loader.dataset(spec).test
        roughly = seconds_per_image(view.model, test.take(0, 2, view.device)[0])
        count = view.batch if view.device.type == "cuda" else min(max(int(_PASS_SECONDS / roughly), 2), view.batch)
        x, y = test.take(0, count, view.device)
        forward = seconds_per_image(view.model, x)
        gradient = 2 * forward  # if there is none, attacks run a surrogate
        with suppress(*PLUGIN_ERRORS), seeded(x.device, "timing") as rng:
            engine, durations = Engine(view, rng), []
            for _ in range(3):  # the first checks the speed-ups
                started = time.perf_counter()
                engine.gradient(x, cross_entropy, y).loss.cpu()
                durations.append(time.perf_counter() - started)
            gradient = min(durations) / len(x)
        return Seconds(0, 0).plus(Seconds(forward, gradient), len(x) / (len(x) + self._overhead(view)))

    def _survivors(self, spec: ModelSpec, view: View, threat: Threat) -> float | None:
        """All, if the defense removes every change. Given weights meet a short attack, if their gradient is true."""
        x, y = self.loader.dataset(spec).test.take(0, max(view.batch // 8, PROBE_IMAGES), view.device)
        model, traits = view.model, view.traits
        with seeded(x.device, "timing") as rng, torch.no_grad():
            if threat.image == "released":
                x, model = model.release(x, rng), model.after_release()
            if not traits.random and is_unmoved(model, x[:2], threat.ball, view.batch):
                return 1.0
            if traits.random or traits.gradient != "true" or not spec.origin.checkpoints:
                return None
            if threat.norm not in _TRIAL.norms:
                return None
            images = _TRIAL.perturb(_TRIAL.aimed(replace(view, models=(model,)), x, y), x, y, threat.ball, rng)
            return float((model.predict(images, rng) == y).float().mean())


def _passes(member: Classifier, run: Callable[[Tensor, torch.Generator], object], x: Tensor) -> tuple[float, bool]:
    """How often each image goes through the network, and whether its gradient is taken."""
    rows, tracked = Counter[nn.Module](), set[bool]()

    def count(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        rows[layer] += len(inputs[0])
        tracked.add(inputs[0].requires_grad)

    # An error recurs in the run, which reports it.
    with ExitStack() as hooks, suppress(*PLUGIN_ERRORS), seeded(x.device, "timing") as rng, torch.enable_grad():
        for layer in member.network.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(count))
        run(x.clone(), rng)
    return max(next(iter(rows.values()), 0) / len(x), 1), any(tracked)
