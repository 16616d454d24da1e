"""A run: plan, train, examine, attack, test the attacks, and store what comes back."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from rich.console import Console

from bench.config.document import Place
from bench.config.matrix import ModelEntry, ResolvedMatrix
from bench.config.models import ModelSpec
from bench.datasets.files import FileImages
from bench.errors import InputError
from bench.ids.content import files_in
from bench.models.loader import ModelLoader
from bench.runner.addresses import config_hashes
from bench.runner.executors.executor import Executor
from bench.runner.format1 import adopt_checkpoints
from bench.runner.jobs.base import PLUGIN_ERRORS, Job, explain
from bench.runner.naming import MatrixWriter
from bench.runner.plan import Plan, Planner
from bench.runner.progress import with_progress
from bench.runner.selection import Selection
from bench.store.database import StoredMatrix
from bench.store.inputs import stamp
from bench.store.lock import sole_writer
from bench.store.records import Progress


def validate(matrix: ResolvedMatrix, loader: ModelLoader, selection: Selection) -> None:
    """Everything that can be refused before any work."""
    selection.check(matrix)
    for model in matrix.models:
        validate_model(model.spec, loader)
    for protocol in matrix.protocols:
        protocol.check_images(loader.dataset(matrix.models[0].spec))


def validate_model(spec: ModelSpec, loader: ModelLoader) -> None:
    with blaming(spec.dataset.entry.place):
        loader.dataset(spec)
    with blaming(spec.defense.entry.place):
        loader.validate(spec)


@contextmanager
def blaming(place: Place) -> Iterator[None]:
    """Whatever a plugin raises here is its entry's fault."""
    try:
        yield
    except (InputError, OSError):
        raise
    except PLUGIN_ERRORS as error:
        raise place.error(explain(error)) from error


def run_matrix(
    matrix: ResolvedMatrix,
    loader: ModelLoader,
    selection: Selection,
    executor: Executor,
    console: Console,
    options: str = "",
    saving: Collection[ModelEntry] = (),
) -> tuple[str, Plan]:
    """Compute what is missing. Returns the name that the rows are stored under, and the final plan.

    `options` says in a few words how the run departs from the registry. The adversarial images of the models in
    `saving` are kept, and what was stored without them is attacked again.
    """
    validate(matrix, loader, selection)
    say = partial(console.print, markup=False, highlight=False, soft_wrap=True)
    with sole_writer(loader.workspace, matrix.name) as store:
        hashes, planner = config_hashes(matrix, loader), Planner(matrix, loader, store, selection)
        planner.saving = saving
        for model in matrix.models:
            adopt_checkpoints(model, matrix.name, loader, store)
        plan = planner.plan()
        for spec in dict.fromkeys(job.spec for job in (*plan.train, *plan.examine, *plan.attack)):
            with blaming(spec.defense.entry.place):
                loader.check_networks(spec)
        presentation = matrix.presentation | {"options": options, "inputs": _inputs(matrix, loader)}
        presentation |= _for_readers(matrix, loader)
        writer = MatrixWriter(store, StoredMatrix(matrix.name, matrix.dataset, presentation, hashes), say)
        writer.choose_name(plan)
        _announce(plan, planner, say)

        def work(jobs: Sequence[Job]) -> None:
            jobs = [replace(job, inputs=job.read_inputs(loader)) for job in jobs]
            for record in with_progress(executor.run(jobs), jobs, writer.new.name, loader.workspace, console):
                planner.note(record)
                if not isinstance(record, Progress):
                    store.write(record)

        writer.write(plan)
        for kind in ("train", "examine"):  # each needs the results of the kind before it
            if jobs := getattr(plan, kind):
                work(jobs)
                writer.write(plan := planner.plan())
        if plan.attack:
            work(plan.attack)
        if tests := planner.due_tests(plan):
            work(tests)
        return writer.new.name, plan


def _inputs(matrix: ResolvedMatrix, loader: ModelLoader) -> dict[str, str]:
    plugins = [step.instance for attack in matrix.attacks for step in attack.attack]
    named = files_in([plugins, [(model.spec.defense.instance, model.spec.origin.files) for model in matrix.models]])
    registry = [loader.workspace.registry] if loader.workspace.registry else []
    return stamp([*registry, *loader.ids.files, *named], loader.workspace)


def _for_readers(matrix: ResolvedMatrix, loader: ModelLoader) -> dict[str, object]:
    """What reports and the export need, and cannot look up: which images these are, and what is not ours to cite."""
    spec = matrix.models[0].spec  # all models have the same test images
    dataset = loader.dataset(spec)
    images = {"index": dataset.test_index.tolist(), "label": dataset.test.labels.tolist()}
    if isinstance(dataset.test, FileImages):
        images["file"] = dataset.test.names
    plugins = [plugin.instance for attack in matrix.attacks for plugin in attack.attack]
    classes = {type(each) for each in (*plugins, *(model.spec.defense.instance for model in matrix.models))}
    users = sorted(each.__name__ for each in classes if not each.__module__.startswith("bench."))
    return {"test_images": images, "source": type(spec.dataset.instance).__name__, "users_plugins": users}


def _announce(plan: Plan, planner: Planner, say: Callable[[str], None]) -> None:
    if plan.stale:
        kept = "Keeping them; their rows are flagged."
        again = "Training again; the old files stay, and --keep-stale uses them."
        outcome = kept if planner.loader.keep_stale else again
        say(f"The code that trained {', '.join(dict.fromkeys(plan.stale))} has changed. {outcome}")
    has_work = plan.train or plan.examine or plan.attack or planner.due_tests(plan)
    if not has_work and not any(each.status == "failed" for each in plan.entries):
        say("Nothing to compute: every result is stored.")
