"""A plan, and the time of its jobs."""

from dataclasses import dataclass

from bench.config.matrix import ResolvedMatrix
from bench.errors import InputError
from bench.models.loader import ModelLoader
from bench.runner.estimate.attacks import AttackTimes
from bench.runner.estimate.pace import Timer
from bench.runner.jobs.base import PLUGIN_ERRORS, explain
from bench.runner.jobs.train import TrainJob
from bench.runner.plan import Plan, Planner
from bench.runner.run import validate
from bench.runner.selection import Selection
from bench.store.database import Store


@dataclass(frozen=True)
class Forecast:
    plan: Plan
    stored: dict[tuple[object, ...], int]  # images, by entry key
    untested: set[str]  # the planted-example tests that stored results still call for
    training_seconds: float
    attack_seconds: float  # with all that goes with attacks: keys, substitutes, the judge and the planted-example test
    most_attack_seconds: float  # the same, if no attack fools an image


def forecast(matrix: ResolvedMatrix, loader: ModelLoader, selection: Selection) -> Forecast:
    """Writes nothing."""
    validate(matrix, loader, selection)
    store = Store(loader.workspace.database) if loader.workspace.database.exists() else None
    planner, timer, paces = Planner(matrix, loader, store, selection), Timer(loader), {}
    first = planner.plan()
    pending = {job.spec for job in (*first.train, *first.examine, *first.attack, *planner.due_tests(first))}
    unexamined = {(entry.defense, entry.seed) for entry in first.entries if not entry.cell and not entry.status}
    for model in planner.chosen_models():
        if model.spec in pending or (model.name, model.spec.seed) in unexamined:
            threats = {attack.threat for attack in matrix.attacks if selection.includes(model, attack)}
            try:
                planner.assumed[model], paces[model.spec] = timer.examine(model.spec, threats)
            except PLUGIN_ERRORS as error:  # a traceback would print a message that may quote a key
                raise InputError(f"{model.name}: {explain(error, model.spec)}") from None
    plan = planner.plan()
    stored = {entry.key: min(entry.samples, planner.counts[entry.cell or ""]) for entry in plan.entries}
    untested = {task.cell for job in planner.due_tests(plan) for task in job.tasks}
    by_checkpoint = {loader.checkpoints(job.spec)[job.member].current: job for job in plan.train}  # some are shared
    training = sum(paces[job.spec].training * _training_images(job, loader) for job in by_checkpoint.values())
    times = AttackTimes(loader, paces, planner.counts)
    try:
        likely, most = (times.total(plan, untested, all_survive) for all_survive in (False, True))
    except PLUGIN_ERRORS as error:  # in a plugin's `expected_work`
        raise InputError(explain(error)) from None
    return Forecast(plan, stored, untested, training, likely, max(likely, most))


def _training_images(job: TrainJob, loader: ModelLoader) -> float:
    """Over all epochs, in images of the test split's size."""
    dataset, recipe = loader.dataset(job.spec), job.spec.recipe
    assert recipe is not None
    crops = (recipe.stage_at(epoch)[0].crop_size for epoch in range(job.epochs))
    pixels = dataset.shape[1] * dataset.shape[2]
    return len(dataset.train or ()) * sum(crop**2 / pixels if crop else 1 for crop in crops)
