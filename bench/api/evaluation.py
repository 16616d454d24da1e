"""Evaluating a model in hand. It takes the same path as a matrix, in a temporary folder."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch
from rich.console import Console
from torch import Tensor, nn

from bench.api.adversarial import stored_rows
from bench.api.matrices import plain_float32, results
from bench.attacks.core.steps import Perturb, Prepare, Step, Suite
from bench.attacks.core.threat import Threat
from bench.config.catalog import Attack, Registry, check_order
from bench.config.document import Place, table_of
from bench.config.fields import convert
from bench.config.matrix import AttackEntry, ModelEntry, ResolvedMatrix, check_attack_name, open_registry
from bench.config.models import PRETRAINED, ModelSpec, NetworkSpec, Normalization, Origin, Rejects, read_ancestor
from bench.config.plugin import Plugin
from bench.datasets.arrays import from_arrays
from bench.datasets.assembly import MAX_CLASSES, numbered
from bench.datasets.base import Dataset, Source
from bench.defenses.core.defense import Defense
from bench.defenses.core.modules import deep_copy, freeze
from bench.defenses.core.network import Network
from bench.defenses.core.parts import CPU
from bench.defenses.core.seeding import seeded
from bench.defenses.standard import Standard
from bench.errors import InputError
from bench.ids.content import digest
from bench.models.inputs import network_inputs
from bench.models.loader import ModelLoader
from bench.models.modules import count_classes, plain
from bench.models.rejecting import extra_columns, with_reject_column
from bench.runner.executors.executor import InProcess, parse_devices
from bench.runner.run import run_matrix
from bench.runner.selection import Selection
from bench.scoring.adversarial import strongest_images
from bench.scoring.rows import NOT_RUN
from bench.store.candidates import CandidateFiles
from bench.workspace import PathLike, Workspace

_NAME = "evaluate"
_INSPECTED_IMAGES = 8
_HERE = Place(Path("bench.evaluate"))

Eps = float | str | Sequence[float | str] | None
OneAttack = str | Step | Sequence[Step]
Attacks = OneAttack | Sequence[OneAttack] | Mapping[str, OneAttack]


def evaluate(
    model: nn.Module,
    x: Any,
    y: Any,
    *,
    threat: str | Threat | Mapping[str, Any] = "white-box",
    attacks: Attacks = "auto",
    eps: Eps = None,
    normalize: tuple[Sequence[float], Sequence[float]] | None = None,
    rejects: str | Mapping[str, Any] | None = None,
    defense: Defense | None = None,
    train: tuple[Any, Any] | None = None,
    ancestor: PathLike | None = None,
    key_file: PathLike | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    float32: bool = False,
    registry: PathLike | None = None,
    quiet: bool = True,
    return_adversarial: bool = False,
) -> pd.DataFrame:
    """Attack a copy of `model`, which maps [0, 1] images to logits, and return the export's table. Nothing is stored.

    An attack is a registry name, a step, or a list of steps. `defense`, then `normalize` (mean and std), go in front
    of the model, and `train` gives the attacker labelled images. `rejects` says how the model refuses an image:
    "last-logit", "flag", "blank", or a threshold on a score that it returns, such as {"above": 0.5}. `ancestor`
    names the public weights from which a keyed model descends: "timm/NAME", or a file.

    With `return_adversarial`, the column `adversarial` holds each row's images as a `bench.Adversarial`, in the order
    of `x`. It is None in a row without images, and in a stage of a suite.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if defense is not None and not isinstance(defense, Defense):
        raise InputError(f"defense must be an instance of a Defense class, such as BitDepth(bits=3), not {defense!r}")
    if defense and len(defense.members()) > 1:
        raise InputError("this defense has several members and so needs several models; use a matrix and bench.run")
    where = parse_devices(device)[0]
    with TemporaryDirectory() as folder, _isolated(where), plain_float32(float32):
        loader = ModelLoader(Workspace.at(folder, folder, registry), where)
        catalog, normalization = open_registry(loader.workspace.registry), _normalization(normalize)
        module = plain(_frozen_copy(model, "model"))
        threat_name, threats = _threats(catalog, threat, eps)
        own_defense = _frozen_copy(defense or Standard(), "defense")
        form = convert(table_of({"rejects": rejects}, _HERE)["rejects"], Rejects | None, "rejects", _HERE)
        chains, dataset = _attacks(catalog, attacks), _dataset(module, own_defense, normalization, form, x, y, train)
        spec = ModelSpec(
            dataset=Plugin.holding(_Loaded(dataset), _HERE),
            defense=Plugin.holding(own_defense, _HERE),
            network=_InHand(network="the model", normalize=normalization, rejects=form, place=_HERE, module=module),
            recipe=None,
            origin=Origin(
                checkpoint=PRETRAINED,
                key_file=None if key_file is None else Path(key_file).expanduser(),
                ancestor=None if ancestor is None else read_ancestor(str(ancestor), _HERE),
            ),
            seed=int(seed),
        )
        loader.validate(spec)
        if any(isinstance(chain[0].instance, Suite) for chain in chains.values()):
            _refuse_weakened_suite(threats[0], loader.is_keyed(spec), dataset)
        name = type(defense or module).__name__
        entries = tuple(
            AttackEntry(threat_name, each, label, label, chain, len(dataset.test))
            for each in threats
            for label, chain in chains.items()
        )
        matrix = ResolvedMatrix(name=_NAME, dataset="arrays", models=(ModelEntry(name, name, spec),), attacks=entries)
        console, saving = Console(stderr=True, quiet=quiet), matrix.models if return_adversarial else ()
        run_matrix(matrix, loader, Selection(), InProcess(loader), console, saving=saving)
        table = results(_NAME, out=folder)
        if return_adversarial:
            files = CandidateFiles(loader.workspace.candidates)
            rows = [row for row in stored_rows(loader.workspace, _NAME) if row.status != NOT_RUN]
            found = [strongest_images(row, files) if row.robust.size and not row.is_stage else None for row in rows]
            table["adversarial"] = pd.Series([each and each.by_index() for each in found], dtype=object)
        return table


@dataclass(frozen=True)
class _Loaded(Source):
    dataset: Dataset

    def load(self, data_folder: Path) -> Dataset:
        return self.dataset


@dataclass(frozen=True, kw_only=True)
class _InHand(NetworkSpec):
    module: nn.Module = field(compare=False)

    def factory(self) -> Any:
        return lambda: deep_copy(self.module)

    def source_module(self) -> None:
        return None  # its results are not kept


@contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """The caller's modes would hide gradients or blur the judge, and the caller's generators must not advance."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with (
            torch.inference_mode(False),
            torch.autocast(device.type, enabled=False),
            torch.cuda.device(device if device.type == "cuda" else -1),
            seeded(device, _NAME),
        ):
            yield
    finally:
        torch.set_default_dtype(dtype)


def _frozen_copy[T](original: T, name: str) -> T:
    try:
        twin = deep_copy(original)
    except Exception as error:
        raise InputError(f"attacks need a copy of the {name}, and making it failed: {error}") from None
    freeze(twin)
    return twin


def _normalization(normalize: tuple[Sequence[float], Sequence[float]] | None) -> Normalization | None:
    if normalize is None:
        return None
    try:
        return Normalization(*(tuple(torch.as_tensor(values).flatten().tolist()) for values in normalize))
    except (TypeError, ValueError) as error:
        raise InputError(f"normalize must be (mean, std): {error}") from None


def _dataset(
    module: nn.Module,
    defense: Defense,
    normalize: Normalization | None,
    rejects: Rejects | None,
    x: Any,
    y: Any,
    train: tuple[Any, Any] | None,
) -> Dataset:
    if train is not None and not (isinstance(train, tuple | list) and len(train) == 2):
        raise InputError("train must be a pair: (images, labels)")
    x_train, y_train = train or (None, None)
    if not np.ndim(y):
        y = [y.item() if isinstance(y, Tensor) else y]
    sides: Sequence[int] = getattr(x, "shape", ())
    if len(y) == 1 and (len(sides) == 2 or (len(sides) == 3 and sides[0] > 1)):
        x = x[None]
    # A few images need not show every class, so the model says how many there are.
    dataset = from_arrays(x, y, x_train, y_train, MAX_CLASSES)
    images, labels = dataset.test.take(0, _INSPECTED_IMAGES, CPU)
    received = network_inputs(defense, images, max(int(labels.max()) + 1, 2)) or [images]
    if received[-1].shape != images.shape:
        images = received[-1][: len(labels)]
    fits = normalize and len(normalize.mean) in (1, images.shape[1])  # if not, building the network says so
    module = with_reject_column(deep_copy(module), rejects) if rejects else module
    network = Network(module, *((normalize.mean, normalize.std) if normalize and fits else ())).float().cpu()
    try:
        classes = count_classes(network, images, labels[: len(images)]) - extra_columns(rejects)
    except ValueError as error:
        raise InputError(f"the model {error}") from None
    highest = max(int(split.labels.max()) for split in (dataset.test, dataset.train) if split)
    if highest >= classes:
        has = f"{classes} {'classes' if extra_columns(rejects) else 'outputs'}"
        raise InputError(f"there is a label {highest}, but the model has {has}; labels count from 0")
    return replace(dataset, classes=numbered(classes))


def _refuse_weakened_suite(threat: Threat, keyed: bool, dataset: Dataset) -> None:
    """`auto` leaves out the stages that cannot run, and without these it would call a broken defense robust."""
    grants = threat.grants(keyed)
    if "data" in grants and "key" not in grants and dataset.train is None:
        work = "recovers the key from" if "weights" in grants else "trains a substitute on"
        raise InputError(f"in this threat `auto` {work} labelled images; pass train=(images, labels)")


def _threats(catalog: Registry, threat: str | Threat | Mapping[str, Any], eps: Eps) -> tuple[str, list[Threat]]:
    if not isinstance(threat, str):
        own = table_of({"custom": threat if isinstance(threat, Mapping) else vars(threat)}, _HERE)
        threat, catalog.sections["threats"] = "custom", own
    overrides = {} if eps is None else {"eps": np.asarray(eps)}
    return threat, catalog.threats(threat, _HERE, table_of(overrides, _HERE))


def _attacks(catalog: Registry, attacks: Attacks) -> dict[str, Attack]:
    found: dict[str, Attack] = {}
    if isinstance(attacks, Mapping):
        for label, attack in attacks.items():
            check_attack_name(label, _HERE)
            points = _chains(catalog, attack)
            found |= {label if len(points) == 1 else f"{label}: {name}": chain for name, chain in points.items()}
    else:
        several = isinstance(attacks, list | tuple) and not _is_chain(attacks)
        for each in attacks if several else [attacks]:  # type: ignore[union-attr]
            for name, chain in _chains(catalog, each).items():
                found[f"{name}-{len(found) + 1}" if name in found else name] = chain
    if not found:
        raise InputError("attacks must name at least one")
    _refuse_lookalikes([plugin.instance for chain in found.values() for plugin in chain])
    return found


def _is_chain(steps: Sequence[object]) -> bool:
    """As in a registry. Run apart, the last step would lack the key that the others find."""
    return bool(steps) and isinstance(steps[-1], Perturb) and all(isinstance(step, Prepare) for step in steps[:-1])


def _chains(catalog: Registry, attack: object) -> dict[str, Attack]:
    if isinstance(attack, str):
        return catalog.attacks(attack, _HERE)
    steps: list[Any] = list(attack) if isinstance(attack, list | tuple) else [attack]
    if not steps or not all(isinstance(step, Step) for step in steps):
        raise InputError(f"an attack is a registry name, a step such as PGD() or a list of steps, not {attack!r}")
    chain = tuple(Plugin.holding(step, _HERE) for step in steps)
    check_order(chain, _HERE)
    return {"+".join(type(step).__name__ for step in steps): chain}


def _refuse_lookalikes(steps: list[Step]) -> None:
    """Results are filed under a class's name and fields, so steps that differ elsewhere would share one result."""
    seen: dict[str, Step] = {}
    for step in steps:
        first = seen.setdefault(digest(step, type(step).__module__), step)
        if type(first) is not type(step) or digest(vars(first)) != digest(vars(step)):
            raise InputError(
                f"two different attacks are both {step!r}; give each class its own name, "
                "and declare its parameters as the fields of a @dataclass(frozen=True)"
            )
