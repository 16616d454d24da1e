"""The time of a plan's attacks, from the work that each step expects and the images that are likely to reach it."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from statistics import mean

from bench.attacks.core.steps import Chain, Perturb, Prepare, Stage, needs
from bench.attacks.core.threat import Threat
from bench.attacks.core.view import Setting
from bench.config.catalog import Attack
from bench.config.models import ModelSpec
from bench.defenses.core.recipe import Recipe
from bench.ids.content import digest
from bench.models.loader import ModelLoader
from bench.observations import BROKEN, Traits
from bench.runner.estimate.pace import Pace, Seconds
from bench.runner.jobs.attack import AttackJob
from bench.runner.jobs.base import spans
from bench.runner.jobs.planted import PlantedJob, PlantedTask
from bench.runner.jobs.stages import stages
from bench.runner.judge import CONFIRMING_DRAWS, FRESH_DRAWS, SELECTION_DRAWS
from bench.runner.plan import Plan
from bench.scoring.planted import ROUND

# Shares of the images that are correct: when clean, and at least so many after these attacks.
_CLEAN, _AFTER_BLACK_BOX, _AFTER_ONE_STEP = 0.8, 0.3, 0.1
_PASSES_TO_FOOL, _QUERIES_TO_FOOL = 4, 100  # an image, for an attack that then stops
_WIDENING = 2  # a stage's sample doubles while it gains
_PLANTING = 30  # points that are classified for each planted example


@dataclass
class AttackTimes:
    loader: ModelLoader
    paces: Mapping[ModelSpec, Pace]
    counts: Counter[str]  # of stored images, by cell
    all_survive: bool = field(default=False, init=False)
    _stages: dict[tuple[object, ...], dict[str, Stage]] = field(default_factory=dict)  # slow to find for some keys
    _left: dict[str, float] = field(default_factory=dict)  # the share of images that each cell leaves correct
    _prepared: set[tuple[object, ...]] = field(default_factory=set)

    def total(self, plan: Plan, untested: Collection[str], all_survive: bool) -> float:
        self.all_survive, self._left, self._prepared = all_survive, {}, set()
        attacks = sum(seconds for job in plan.attack for seconds in self._tasks(job))
        tests = {
            task.cell: self._planted(job, task)
            for job in plan.planted
            for task in job.tasks
            if task.cell in untested
            or (not self.counts[task.cell] and self._left.get(task.entry.cell or "", 0) > BROKEN)
        }
        return attacks + sum(tests.values())

    def _tasks(self, job: AttackJob) -> Iterator[float]:
        for task in job.tasks:
            if task.cell in self._left:  # another job shares it
                continue
            attacker = self._attacker(job.spec, job.traits, task.threat)
            stage, before = self._stages_of(job.attack, attacker)[task.stage], self._correct_in(task.previous, job)
            if task.previous and (before <= stage.if_left or stage.only_after_gain):
                self._left[task.cell] = before
                continue
            after = self._left[task.cell] = before if self.all_survive else min(attacker.leaves(stage.chain), before)
            share = self._correct_in(task.smaller, job) if task.smaller else 1
            share = before * min(stage.share * _WIDENING, 1) if task.previous else share
            for start, stop in spans(task.start, task.stop, job.chunk):
                images = math.ceil(share * (stop - start))
                yield attacker.seconds(stage.chain, images, after / before if task.previous else after / (share or 1))
            for key, seconds in attacker.preparations(stage.chain):
                if key not in self._prepared and not self.counts[task.cell]:
                    yield seconds
                self._prepared.add(key)

    def _correct_in(self, cell: str | None, job: AttackJob) -> float:
        stored = job.earlier.get(cell or "", {}).get("hits")
        return self._left.get(cell or "", mean(map(bool, stored)) if stored else _CLEAN)

    def _planted(self, job: PlantedJob, task: PlantedTask) -> float:
        """One round, which the first real attack passes."""
        attacker = self._attacker(job.spec, job.traits, task.threat)
        first = next(stage for stage in self._stages_of(task.attack, attacker).values() if needs(stage.chain))
        points = ROUND * _PLANTING * (FRESH_DRAWS if job.traits.random else 1)
        return points * attacker.pace.model.forward + attacker.seconds(first.chain, ROUND, 0)

    def _stages_of(self, attack: Attack, attacker: "_Attacker") -> dict[str, Stage]:
        if (key := (attacker.spec, attacker.threat, *map(id, attack))) not in self._stages:
            steps, dataset = [plugin.instance for plugin in attack], self.loader.dataset(attacker.spec)
            self._stages[key] = stages(steps, attacker.setting, attacker.threat, dataset)
        return self._stages[key]

    def _attacker(self, spec: ModelSpec, traits: Traits, threat: Threat) -> "_Attacker":
        setting = self.loader.setting(spec, self.loader.defense(spec), traits)
        return _Attacker(self.loader, spec, setting, threat, self.paces[spec])


@dataclass(frozen=True)
class _Attacker:
    """Of one model, under one threat."""

    loader: ModelLoader
    spec: ModelSpec
    setting: Setting
    threat: Threat
    pace: Pace

    @property
    def has_model(self) -> bool:
        return "key" in self.threat.grants(self.setting.traits.keyed) or self.setting.runs_without_key

    def leaves(self, chain: Chain) -> float:
        """The share of images that are likely to be correct after it."""
        tried, needed = self.pace.tried.get(self.threat), needs(chain)
        survivors = self.pace.survivors if tried is None else tried
        if "weights" not in needed:
            return max(survivors, _AFTER_BLACK_BOX) if needed else _CLEAN
        if not self.has_model:  # only a search for the key, which takes data, does better than noise
            return max(survivors, BROKEN) if "data" in needed else _CLEAN
        return max(survivors, _AFTER_ONE_STEP) if getattr(chain[-1], "steps", None) == 1 else survivors

    def preparations(self, chain: Chain) -> Iterator[tuple[tuple[object, ...], float]]:
        """The seconds of each prepare step, under a key that is equal where its result is shared."""
        pace, train = self.pace, len(self.loader.dataset(self.spec).train or ())
        members = len(self.setting.defense.members())
        for position, step in enumerate(chain):
            if isinstance(step, Prepare):
                work, trains = step.expected_work(self.setting), "weights" in step.gives
                epochs = min(work.epochs, (self.spec.recipe or Recipe()).epochs) if trains else work.epochs
                training = pace.network.training if work.bare else members * pace.training
                seconds = epochs * min(work.images, train) * training
                seconds += work.forward * pace.model.forward + work.gradients * pace.model.gradient
                spec = self.spec  # an undefended substitute serves all models of one network and recipe
                owner = (spec.network.label, spec.recipe, spec.seed) if trains and work.bare else spec
                yield (owner, digest(chain[: position + 1])), seconds

    def seconds(self, chain: Chain, images: int, surviving: float) -> float:
        """To attack and judge so many images, of which this share is not fooled."""
        pace, last, random = self.pace, chain[-1], self.setting.traits.random
        before = [step.expected_work(self.setting) for step in chain if isinstance(step, Prepare)]
        is_bare, models = any(work.bare for work in before), math.prod(work.models for work in before)
        confirming = CONFIRMING_DRAWS * max(1 - surviving, 0) if isinstance(last, Perturb) else 0
        judging = (FRESH_DRAWS + SELECTION_DRAWS + confirming if random else 1) * pace.model.forward
        if not isinstance(last, Perturb):
            return images * (models + 2) * judging  # also behind the owner's key, and behind none
        work, each = last.expected_work(self.setting), pace.network if is_bare else pace.model
        if last.minimum_norm:  # those attacks keep to float32
            each = Seconds(each.forward, 2 * each.forward)
        draws = math.prod(work.draws for work in before) if random and not is_bare else 1
        queries = min(work.forward, self.threat.budget(self.setting.traits.keyed) or math.inf)

        def passes(forward: float, gradients: float, count: float) -> float:
            size = count and count + pace.overhead
            return size * (forward * each.forward + gradients * models * draws * each.gradient)

        is_deployed = "weights" not in last.needs or (self.has_model and not is_bare and "weights" in needs(chain))
        whole = images * min(surviving, 1) if is_deployed and not random and not last.minimum_norm else images
        stopped = passes(min(queries, _QUERIES_TO_FOOL), min(work.gradients, _PASSES_TO_FOOL), images - whole)
        return passes(queries, work.gradients, whole) + stopped + images * judging
