"""From a matrix and what is stored, to the rows that the matrix has and the jobs that are left."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from bench.attacks.auto import Auto
from bench.attacks.autoattack import AutoAttack
from bench.attacks.core.steps import Chain, Perturb, Suite, grants_used, needs
from bench.attacks.core.threat import Threat
from bench.attacks.core.view import Setting
from bench.config.matrix import AttackEntry, ModelEntry, ResolvedMatrix
from bench.config.models import ModelSpec
from bench.ids.content import describe, digest
from bench.models.declared import missed_accuracy
from bench.models.loader import ModelLoader
from bench.models.outputs import same_outputs, sample_outputs
from bench.observations import Traits
from bench.runner.addresses import chain_address, clean_cell_id, threat_address
from bench.runner.jobs.attack import AttackJob, Task
from bench.runner.jobs.base import PLUGIN_ERRORS, explain
from bench.runner.jobs.examine import ExamineJob
from bench.runner.jobs.planted import PlantedJob, PlantedTask, why_untested
from bench.runner.jobs.stages import obstacle, stages
from bench.runner.jobs.train import TrainJob
from bench.runner.selection import Selection
from bench.runner.sweeps import keeps_fooled, skips_fooled
from bench.scoring.rows import rows_of
from bench.store.candidates import CandidateFiles, unattacked
from bench.store.database import Store
from bench.store.records import Details, Entry, Failure, ModelRecord, Record, Unit

StoredModel = tuple[str | None, tuple[str, int]]  # a stored model's id, and the defense and seed that it may stand for


@dataclass
class Plan:
    """Each kind of job needs the results of the kind before it, so a run plans again after each."""

    entries: list[Entry] = field(default_factory=list)
    selected: set[Unit] = field(default_factory=set)
    train: list[TrainJob] = field(default_factory=list)
    examine: list[ExamineJob] = field(default_factory=list)
    attack: list[AttackJob] = field(default_factory=list)
    planted: list[PlantedJob] = field(default_factory=list)  # all that may be needed; see `Planner.due_tests`
    stale: list[str] = field(default_factory=list)  # models whose weights were trained by other code
    unverifiable: set[StoredModel] = field(default_factory=set)  # their weights are gone, or they predate the check
    retrained: set[StoredModel] = field(default_factory=set)  # the same training has since given other weights


class Planner:
    def __init__(self, matrix: ResolvedMatrix, loader: ModelLoader, store: Store | None, selection: Selection) -> None:
        self.matrix, self.loader, self.store, self.selection = matrix, loader, store, selection
        self.failed: dict[str, str] = {}  # in this run, by a checkpoint's name or a model's address
        self.assumed: dict[ModelEntry, Traits] = {}  # traits to plan with, for a model that has not been examined
        self.saving: Collection[ModelEntry] = ()  # the models whose adversarial images are kept
        self.addresses: dict[ModelEntry, str | None] = {}
        self._found: dict[ModelEntry, ModelRecord | None] = {}
        self._new: list[ModelRecord] = []  # stored in this run

    def note(self, record: Record) -> None:
        if isinstance(record, Failure):
            self.failed[record.id] = record.reason
        elif isinstance(record, ModelRecord):
            self._new.append(record)
            self._found = {model: found for model, found in self._found.items() if found}

    def chosen_models(self) -> list[ModelEntry]:
        attacks = self.matrix.attacks
        return [model for model in self.matrix.models if any(self.selection.includes(model, each) for each in attacks)]

    def plan(self) -> Plan:
        plan = Plan()
        self.counts = self.store.counts() if self.store else Counter()
        self.records = list(self.store.models().values()) if self.store else []
        for model in self.matrix.models:
            _ModelPlanner(self, model, plan).run()
        # Models and members that are the same under two names are worked on once.
        plan.train = list({job.checkpoint: job for job in plan.train}.values())
        by_size = sorted(plan.examine, key=lambda job: job.stop)
        plan.examine = list({(job.address, *_origin(job.spec)): job for job in by_size}.values())
        plan.attack = _aligned(plan.attack)
        return plan

    def due_tests(self, plan: Plan) -> list[PlantedJob]:
        """The planted-example tests that the stored results call for. One that ended with an error is tried again."""
        if not self.store:
            return []
        rows = rows_of(self.store, [task.entry for job in plan.planted for task in job.tasks])
        due = {row.entry.details.planted_cell for row in rows if row.planted.verdict in ("not run", "error")}
        cells, jobs = self.store.cells(filter(None, due)), []
        for job in plan.planted:  # rows that share a cell share its test
            own = {task.cell: task for task in job.tasks if task.cell in cells}
            if tasks := tuple(replace(task, outcomes=cells.pop(cell).outcomes) for cell, task in own.items()):
                jobs.append(replace(job, tasks=tasks))
        return jobs

    def record_of(self, model: ModelEntry, address: str) -> ModelRecord | None:
        """The stored model at this address that gives the outputs which the model gives now."""
        new = [record for record in self._new if record.provenance.address == address]
        if model not in self._found and len(new) == 1:
            self._found[model] = new[0]
        elif model not in self._found:
            stored = [record for record in self.records if record.provenance.address == address]
            outputs = sample_outputs(self.loader, model.spec) if stored else ()
            matching = (record for record in stored if same_outputs(record.provenance.outputs, outputs))
            self._found[model] = next(matching, None)
        return self._found[model]


def _origin(spec: ModelSpec) -> tuple[object, ...]:
    """Equal code in two folders has one address, yet each copy may read other files beside it."""
    return spec.seed, type(spec.defense.instance), spec.network.source_module()


def _aligned(jobs: list[AttackJob]) -> list[AttackJob]:
    """Jobs that share a cell must cut it into the same chunks, or its results would depend on which comes first."""
    stops = defaultdict(set)
    for task in (task for job in jobs for task in job.tasks):
        stops[task.cell].add(task.stop)
    return [
        replace(job, tasks=tuple(replace(task, cuts=frozenset(stops[task.cell])) for task in job.tasks))
        for job in {job.tasks: job for job in jobs}.values()
    ]


class _ModelPlanner:
    def __init__(self, planner: Planner, model: ModelEntry, plan: Plan) -> None:
        self.planner, self.model, self.plan = planner, model, plan
        self.loader, self.spec = planner.loader, model.spec
        self.dataset, self.checkpoints = self.loader.dataset(self.spec), self.loader.checkpoints(self.spec)
        self.address = planner.addresses[model] = planner.addresses.get(model) or self.loader.address(self.spec)
        self.record = planner.record_of(model, self.address) if self.address else None
        self.traits = self.record.traits if self.record else planner.assumed.get(model)
        is_random = bool(self.traits and self.traits.random)
        self.clean = clean_cell_id(self.record.id if self.record else model.name, self.spec.seed, is_random)
        self.keyed = self.loader.is_keyed(self.spec)
        self.stale = any(checkpoint.stale for checkpoint in self.checkpoints)
        ids = [self.address, *(checkpoint.current.name for checkpoint in self.checkpoints)]
        self.failure = next((planner.failed[id] for id in ids if id in planner.failed), None)
        self.tasks: dict[str, dict[str, Task]] = defaultdict(dict)  # by attack, then by cell
        self.attacks: dict[str, AttackEntry] = {}
        self.tests: list[PlantedTask] = []
        self.smaller: dict[tuple[str, str], str] = {}  # the cell at the latest eps, by the names of threat and attack

    def run(self) -> None:
        attacks = {
            attack: self.planner.selection.includes(self.model, attack)
            for attack in self.planner.matrix.attacks
            if attack.covers(self.model)
        }
        asked = max((attack.samples for attack, selected in attacks.items() if selected), default=0)
        samples = min(asked, len(self.dataset.test))
        self.failure = self.failure or self.missed_declaration(samples)
        by_eps = sorted(attacks, key=lambda attack: attack.threat.eps or 0)  # each builds on the one before
        entries = {attack: self.entries_or_failure(attack, attacks[attack]) for attack in by_eps}
        for attack, selected in attacks.items():
            self.plan.entries += entries[attack]
            self.plan.selected |= {entry.unit for entry in entries[attack] if selected}
        self.compare_with_stored_models()
        if samples and not self.failure:
            self.plan.stale += [self.model.name] * self.stale
            self.add_model_jobs(samples)
            self.plan.attack += [self.attack_job(attack) for attack in self.tasks]
            if self.traits and self.tests:
                job = PlantedJob(label=self.model.name, spec=self.spec, traits=self.traits, tasks=tuple(self.tests))
                self.plan.planted.append(job)

    def compare_with_stored_models(self) -> None:
        weights = self.loader.trained_weights(self.spec)
        for record in self.planner.records:
            pair, earlier = (record.id, (self.model.name, self.spec.seed)), record.provenance.checkpoints
            if not record.provenance.address or (earlier.keys() == weights.keys() and earlier != weights):
                self.plan.unverifiable.add(pair)
                if record.provenance.address and self.address:
                    self.plan.retrained.add(pair)

    def missed_declaration(self, samples: int) -> str | None:
        declared, store = self.spec.origin.clean_acc, self.planner.store
        if declared is None or not store or self.planner.counts[self.clean] < max(samples, 1):
            return None
        clean = store.cells([self.clean])[self.clean]
        correct = [hits / clean.trials for hits in clean.outcomes["hits"]]
        return missed_accuracy(declared, correct, int(self.dataset.test_index.max()) + 1)  # `order` may list a part

    def add_model_jobs(self, samples: int) -> None:
        common: dict[str, Any] = {"label": self.model.name, "spec": self.spec}
        self.plan.train += [
            TrainJob(**common, member=member, checkpoint=checkpoint.current.name, epochs=checkpoint.recipe.epochs)
            for member, checkpoint in enumerate(self.checkpoints)
            if not checkpoint.exists
        ]
        if self.address and (start := self.planner.counts[self.clean]) < samples:
            earlier = sum(record.provenance.address == self.address for record in self.planner.records)
            common |= {"address": self.address, "record": self.record, "earlier": earlier}
            self.plan.examine.append(ExamineJob(**common, start=start, stop=samples, chunk=self.chunk()))

    def attack_job(self, attack: str) -> AttackJob:
        assert self.traits is not None
        tasks, entry, store = tuple(self.tasks[attack].values()), self.attacks[attack], self.planner.store
        cells = {cell for task in tasks if task.previous for cell in (self.clean, task.previous, task.cell)}
        cells |= {task.smaller for task in tasks if task.smaller}
        return AttackJob(
            label=f"{self.model.name}: {entry.name}",
            spec=self.spec,
            model=self.record.id if self.record else "",
            traits=self.traits,
            attack=entry.attack,
            tasks=tasks,
            clean=self.clean,
            earlier={id: cell.outcomes for id, cell in (store.cells(cells) if store else {}).items()},
            chunk=self.chunk(of_suite=any(task.previous for task in tasks)),
        )

    def chunk(self, of_suite: bool = False) -> int:
        """A suite's stages start on a few percent of a chunk, so it gets 100 images up to a size of 224 x 224."""
        pixels = self.dataset.shape[1] * self.dataset.shape[2]
        usual = (2000 if self.loader.device.type == "cuda" else 250) * 32**2 // max(pixels, 32**2)
        for_samples = 100 * 224**2 // max(pixels, 224**2) if of_suite else 0
        return self.planner.matrix.chunk or max(10, usual, for_samples) // 10 * 10

    def entries_or_failure(self, attack: AttackEntry, selected: bool) -> list[Entry]:
        try:
            return list(self.entries(attack, selected))
        except PLUGIN_ERRORS as error:  # in a plugin's `needs`, `unsupported` or `offered`
            return [replace(self.blank_entry(attack), status="failed", reason=explain(error))]

    def entries(self, attack: AttackEntry, selected: bool) -> Iterator[Entry]:
        entry, threat = self.blank_entry(attack), attack.threat
        if self.failure or not self.traits:
            yield replace(entry, status="failed", reason=self.failure) if self.failure else entry
            return
        steps = [plugin.instance for plugin in attack.attack]
        suite = isinstance(steps[0], Suite)
        setting = self.loader.setting(self.spec, self.spec.defense.instance, self.traits)
        found = stages(steps, setting, threat, self.dataset)
        if suite:
            attacks = any(needs(stage.chain) for stage in found.values())  # noise alone is no evaluation
            reason = steps[0].unsupported(setting, threat) or (None if attacks else "none of its attacks applies")
        else:
            reason = obstacle(found[""].chain, setting, threat, self.dataset)
        if reason:
            yield replace(entry, status="n/a", reason=reason)
            return
        name, previous = digest(chain_address(self.loader, self.spec, tuple(steps))), self.clean if suite else None
        sweep = attack.threat_name, attack.name
        smaller = self.smaller.get(sweep) if skips_fooled(steps, setting, threat) else None
        for stage in found.values():
            chain = stage.chain
            parts = chain_address(self.loader, self.spec, chain), threat_address(chain, setting, threat)
            alone = digest(self.clean, *parts, replace(stage, chain=()), previous, suite and steps[0].results_version)
            cell = self.smaller[sweep] = digest(alone, smaller) if smaller else alone
            if selected:
                start = self.planner.counts[cell]
                if saves := self.model in self.planner.saving and isinstance(chain[-1], Perturb):
                    files = CandidateFiles(self.loader.workspace.candidates)
                    start = min(start, files.count(cell), files.count(unattacked(self.clean, threat.image)))
                task = Task(
                    cell=cell, threat=threat, stage=stage.name, previous=previous, start=start, stop=entry.samples
                )
                self.add_task(name, attack, replace(task, saves=saves, smaller=smaller))
            details = _with_chain(entry.details, chain, setting, threat)
            if suite:
                previous, details = cell, replace(details, stage_of=attack.name, suite=False)
                yield replace(entry, attack=f"{attack.name}/{stage.name}", cell=cell, details=details)
        details = replace(entry.details if suite else details, keeps_fooled=keeps_fooled(steps, setting, threat))
        if threat.eps and details.makes_images and details.family != "control":
            untested = why_untested(steps, setting, threat)
            planted = None if untested else digest("planted", alone, PlantedJob.results_version)
            details = replace(details, planted_cell=planted, untested=untested)
        entry = replace(entry, cell=cell, details=details)
        if selected and details.planted_cell:
            self.tests.append(PlantedTask(cell=details.planted_cell, entry=entry, threat=threat, attack=attack.attack))
        yield entry

    def add_task(self, name: str, attack: AttackEntry, task: Task) -> None:
        planned = self.tasks.get(name, {}).get(task.cell)
        if task.stop > (planned.stop if planned else task.start):
            self.tasks[name].pop(task.cell, None)  # so that a stage stays behind the one before it
            self.tasks[name][task.cell] = task
            self.attacks.setdefault(name, attack)

    def blank_entry(self, attack: AttackEntry) -> Entry:
        threat, steps = attack.threat, [plugin.instance for plugin in attack.attack]
        return Entry(
            defense=self.model.name,
            threat=attack.threat_name,
            attack=attack.name,
            seed=self.spec.seed,
            norm=threat.norm,
            eps=threat.eps,
            samples=min(attack.samples, len(self.dataset.test)),
            model=self.record.id if self.record else None,
            clean_cell=self.clean,
            details=Details(
                knows=tuple(sorted(threat.knows)),
                grants=tuple(sorted(threat.grants(self.keyed))),
                budget=threat.budget(self.keyed),
                image=threat.image,
                chain=tuple(describe(steps)),
                makes_images=isinstance(steps[-1], Perturb | Suite),
                suite=isinstance(steps[-1], Suite),
                shipped=type(steps[-1]) in (Auto, AutoAttack),
                stale=self.stale and self.loader.keep_stale,
            ),
        )


def _with_chain(details: Details, chain: Chain, setting: Setting, threat: Threat) -> Details:
    last, needed = chain[-1], needs(chain)
    has_key = not setting.traits.keyed or setting.runs_without_key or "key" in grants_used(chain, setting, threat)
    return replace(
        details,
        chain=tuple(describe(step) | describe(step.resolved(threat.ball, setting.shape[0])) for step in chain),
        family="gradient" if "weights" in needed else "black-box" if needed else "control",
        guesses_key=not has_key,
        minimum_norm=bool(getattr(last, "minimum_norm", False)),
        targeted=bool(getattr(last, "targeted", False)),
        steps=steps if isinstance(steps := getattr(last, "steps", None), int) else None,
    )
