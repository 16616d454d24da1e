"""Attacking the images of one chunk, and having the judge score the result."""

import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bench.attacks.auto.policy import Standing, run_stage
from bench.attacks.core.ball import per_image
from bench.attacks.core.steps import Perturb, Stage, grants_used, with_oracle
from bench.attacks.core.threat import Threat
from bench.attacks.core.view import View
from bench.defenses.core.keys import Permutation, derive
from bench.defenses.core.model import Model
from bench.defenses.core.seeding import seeded
from bench.models.loader import secret_of
from bench.observations import Notes
from bench.runner.jobs.base import EXAMPLES, pack_examples
from bench.runner.jobs.invariance import is_unmoved
from bench.runner.jobs.preparation import Preparation
from bench.runner.judge import Judge, Outcomes
from bench.scoring.outcomes import ALWAYS_ATTACKED
from bench.store.candidates import CandidateFiles
from bench.store.records import Chunk


class _Candidate(NamedTuple):
    strength: float  # the lower, the stronger
    margin: float
    hits: int
    image: Tensor


@dataclass
class ChunkAttack:
    cell: str
    start: int
    stop: int
    stage: Stage  # an attack that is not a suite is a stage without a name
    threat: Threat
    model: Model
    preparation: Preparation
    batch: int
    is_first: bool  # no earlier chunk has run the stage, so the time and the notes of preparing it go to this one
    notes: Notes = field(default_factory=Notes)
    seconds: float = 0.0
    examples: bytes | None = None
    rounds: int = 0
    sources: str | None = None  # if its images are saved: what the unattacked ones are filed under
    candidates: dict[int, "_Candidate"] = field(default_factory=dict)  # the strongest so far, by position in the chunk

    def __post_init__(self) -> None:
        self.spec, loader, self.step = self.preparation.spec, self.preparation.loader, self.stage.chain[-1]
        self.x, self.y = loader.dataset(self.spec).test.take(self.start, self.stop, loader.device)
        setting = self.preparation.setting
        stream, random = (self.spec.seed, self.start), setting.traits.random
        if isinstance(self.step, Perturb) and self.threat.image == "released":
            with seeded(loader.device, "release", *stream) as rng, torch.no_grad():
                self.x, self.model = self.model.release(self.x.clone(), rng), self.model.after_release()
        self.judge = Judge(
            model=self.model,
            random=random,
            batch=self.batch,
            stream=stream,
            classes=setting.classes,
            rejects=setting.traits.rejects,
        )
        if (
            isinstance(self.step, Perturb)
            and not random
            and is_unmoved(self.model, self.x, self.threat.ball, self.batch)
        ):
            self.notes.unmoved = len(self.x)

    def on_all_images(self) -> Chunk:
        if isinstance(self.step, Perturb):
            return self._chunk(self._attack_once(torch.arange(len(self.x))))
        outcomes, per_model = self.judge.score_models(self._view.models or (self._view.model,), self.x, self.y)
        if self.spec.origin.key_file:  # anyone can draw the guessed keys again, so hide which of them did well
            order = Permutation(len(per_model)).draw(derive(secret_of(self.spec), "order of guesses"))
            per_model = [per_model[index] for index in order.tolist()]
        elif len(per_model) == 1:
            self.notes += self.judge.compare_keys(self._view.model)
        return replace(self._chunk(outcomes), trials=self.judge.trials * len(per_model), per_model=per_model)

    def on_unfooled(self, smaller: Outcomes) -> Chunk:
        """An image that was fooled at a smaller eps, on every draw, keeps its outcome from there."""
        unfooled = torch.tensor(smaller.get("selection", smaller["hits"])) > 0
        index = (unfooled | (torch.arange(self.start, self.stop) < ALWAYS_ATTACKED)).nonzero()[:, 0]
        found = self._attack_once(index) if len(index) else {}
        outcomes = {name: list(values) for name, values in smaller.items()}
        for name, values in found.items():
            for at, value in zip(index.tolist(), values, strict=True):
                outcomes[name][at] = value
        return self._chunk(outcomes)

    def on_survivors(self, before: Outcomes, clean: Outcomes) -> Chunk:
        """A stage of a suite. Each image keeps the strongest candidate of this stage and those before it."""
        counts = {"hits": torch.tensor(before["hits"])}
        if "selection" in before:
            counts["selection"] = torch.tensor(before["selection"], dtype=torch.float32)
            # A rejected source image is a candidate like any other.
            counts["hits"] += torch.tensor(before.get("rejected", 0))
        strength = "selection" if "selection" in counts else "hits"  # by which candidates are compared
        scale = torch.tensor(clean["margin"]).abs()
        scale.clamp_(min=0.1 * float(scale.mean()) + 1e-30)
        standing = Standing(
            correct=counts[strength] / self.judge.trials,
            margin=torch.tensor(before["margin"]) / scale,
            gained=torch.tensor(before.get("gained", [0] * len(scale))).bool(),
        )
        attacked, queries = torch.zeros(2, len(scale), dtype=torch.long)

        def attack(index: Tensor) -> tuple[Tensor, Tensor]:
            notes = Notes()
            found = self._attack(index, notes)
            # The audit weighs these two against the survivors, so an image must not count twice.
            self.notes += replace(notes, optimized=0, unconverged=0) if attacked[index].any() else notes
            attacked[index] += 1
            queries[index] += torch.tensor(found.get("queries", 0))
            stronger = torch.tensor(found[strength]) < counts[strength][index]
            for name, values in counts.items():
                values[index[stronger]] = torch.tensor(found[name])[stronger]
            return torch.tensor(found[strength]) / self.judge.trials, torch.tensor(found["margin"]) / scale[index]

        run_stage(self.stage, standing, attack)
        for at, candidate in list(self.candidates.items()):  # an earlier stage's file has a better one
            if candidate.strength == before[strength][at] and candidate.margin >= before["margin"][at]:
                del self.candidates[at]
        whole = {**counts, "gained": standing.gained.long(), "attacked": attacked}
        whole |= {"queries": queries} if {"scores", "labels"} & set(self.step.needs) else {}
        margins = [float(f"{value:.4g}") for value in (standing.margin * scale).tolist()]
        return self._chunk({name: values.tolist() for name, values in whole.items()} | {"margin": margins})

    def _chunk(self, outcomes: Outcomes) -> Chunk:
        if self.sources:
            self._save(self.sources)
        chunk = Chunk(cell=self.cell, start=self.start, stop=self.stop, trials=self.judge.trials, outcomes=outcomes)
        return replace(chunk, seconds=self.seconds, notes=self.notes, examples=self.examples)

    def _save(self, sources: str) -> None:
        loader, span = self.preparation.loader, (self.start, self.stop)
        files, x = CandidateFiles(loader.workspace.candidates), self.x.cpu().contiguous().numpy()
        if files.count(sources) < self.stop:
            index = loader.dataset(self.spec).test_index[self.start : self.stop]
            arrays = {"position": np.arange(*span), "images": x, "labels": self.y.cpu().numpy(), "index": index}
            files.write(sources, *span, arrays)
        kept = self.candidates.values()
        arrays = {
            "position": self.start + np.array(list(self.candidates), np.int64),
            "images": torch.stack([each.image for each in kept]).numpy() if kept else x[:0],
            "hits": np.array([each.hits for each in kept], np.int64),
            "strength": np.array([each.strength for each in kept], np.float64),
        }
        files.write(self.cell, *span, arrays)

    def _keep(self, index: Tensor, images: Tensor, outcomes: Outcomes) -> None:
        strengths = outcomes.get("selection", outcomes["hits"])
        found = map(_Candidate, strengths, outcomes["margin"], outcomes["hits"], images.cpu())
        for at, candidate in zip(index.tolist(), found, strict=True):
            kept = self.candidates.get(at)
            # On a random model the first of equals stays, as it does in the outcomes.
            compared = 1 if self.judge.random else 2
            if kept is None or candidate[:compared] < kept[:compared]:
                self.candidates[at] = candidate

    @cached_property
    def _view(self) -> View:
        chain, preparation = self.stage.chain, self.preparation
        prepared = preparation.prepare(
            self.model, chain, grants_used(chain, preparation.setting, self.threat), self.batch
        )
        if self.is_first:
            self.notes += prepared.view.notes
            self.seconds += preparation.charge(prepared, self.cell, self.threat if self.stage.name else self.cell)
        return replace(prepared.view, batch=self.batch)

    def _attack_once(self, index: Tensor) -> Outcomes:
        notes = Notes()
        outcomes = self._attack(index, notes)
        self.notes += notes
        return outcomes

    def _attack(self, index: Tensor, notes: Notes) -> Outcomes:
        step, judge, ball = self.step, self.judge, self.threat.ball
        assert isinstance(step, Perturb)
        x, y, view = self.x[index], self.y[index], replace(self._view, notes=notes)
        stream = (*judge.stream, self.rounds) if self.rounds else judge.stream
        started = time.perf_counter()
        # The deployed model's draws are not the attacker's, or a random defense would be predictable.
        with (
            self.preparation.invalidate_if_mutated(view),
            seeded(x.device, "deployed", *stream) as deployed_rng,
            seeded(x.device, "attack", self.stage.name, *stream) as rng,
        ):
            view = with_oracle(step.aimed(view, x, y), judge.model, step, self.threat, len(x), deployed_rng)
            images = judge.admit(x, step.perturb(view, x.clone(), y.clone(), ball, rng), ball, step.minimum_norm)
        self.seconds += time.perf_counter() - started
        targets = step.targets(y, view.classes)
        if step.minimum_norm:
            outcomes = judge.score_minimum_norm(x, y, images, ball, targets)
        else:
            outcomes = judge.score(images, y, targets, attacked=True)
        if self.sources:  # a minimum-norm attack's image counts only inside the ball
            self._keep(index, torch.where(per_image(ball.contains(ball.distance(x, images))), images, x), outcomes)
        if view.granted_oracle:
            outcomes["queries"] = view.granted_oracle.used.tolist()
        if not self.start and not self.rounds and not self.spec.origin.key_file:  # a perturbation shows a key's pattern
            self.examples = self._examples(x, y, images[:EXAMPLES])
        self.rounds += 1
        return outcomes if self.stage.name else {name: outcomes[name] for name in outcomes if name != "margin"}

    def _examples(self, x: Tensor, y: Tensor, images: Tensor) -> bytes:
        with seeded(x.device, "examples") as rng, torch.no_grad():
            transformed = self.model.members[0].preprocess(images.clone(), rng)
        predictions = self.judge.predictions(self.model, images)[0]
        return pack_examples(source=x, adversarial=images, transformed=transformed, labels=y, predictions=predictions)
