"""Evaluating a model in hand. It takes the same path as a matrix, in a temporary folder."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import torch
from rich.console import Console
from torch import nn

from attacks.core.steps import Step
from attacks.core.threat import Threat
from bench.api import results
from bench.datasets.arrays import from_arrays
from bench.datasets.base import Dataset, Source
from bench.errors import InputError
from bench.execution.executor import open_executor, parse_devices
from bench.models.site import Site
from bench.models.spec import ModelSpec, NetworkSpec, Origin
from bench.planner import Selection
from bench.registry.catalog import Attack, Registry, check_order
from bench.registry.document import Place, table_of
from bench.registry.fields import fill
from bench.registry.plugin import Plugin
from bench.registry.study import Study, Subject, Trial, open_registry
from bench.runner import run_study
from bench.workspace import PathLike, Workspace
from defenses.core.defense import Defense
from defenses.standard import Standard

_NAME = "evaluate"
_HERE = Place(Path("bench.evaluate"))

AttackArgument = str | Step | Sequence[Step]


def evaluate(
    model: nn.Module,
    x: Any,
    y: Any,
    *,
    threat: str | Threat | Mapping[str, Any] = "white-box",
    attacks: AttackArgument | Sequence[AttackArgument] = "auto",
    eps: float | None = None,
    defense: Defense | None = None,
    train: tuple[Any, Any] | None = None,
    key_file: PathLike | None = None,
    seed: int = 0,
    device: str | None = None,
    registry: PathLike | None = None,
    quiet: bool = True,
) -> pd.DataFrame:
    """Attack `model`, which maps [0, 1] images to logits, and return the export's table. The model is not changed.

    An attack is a registry name, a step, or a list of steps. `defense` goes in front of the model, and `train`
    gives the attacker labelled images. Nothing is stored.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    with TemporaryDirectory() as folder:
        workspace = Workspace.at(folder, folder, registry)
        catalog = open_registry(workspace.registry)
        dataset = _dataset(model, x, y, train)
        spec = ModelSpec(
            dataset=Plugin.holding(_Loaded(dataset), _HERE),
            defense=Plugin.holding(defense or Standard(), _HERE),
            network=_InHand(network="the model", place=_HERE, module=model),
            recipe=None,
            origin=Origin(checkpoint="pretrained", key_file=Path(key_file) if key_file else None),
            seed=seed,
        )
        name = type(defense or model).__name__
        trials = tuple(
            Trial(threat if isinstance(threat, str) else "custom", each, label, label, attack, len(dataset.test))
            for each in _threats(catalog, threat, eps)
            for label, attack in _attacks(catalog, attacks).items()
        )
        study = Study(name=_NAME, dataset="arrays", subjects=(Subject(name, name, spec),), trials=trials)
        devices = parse_devices(device)[:1]
        site = Site(workspace, devices[0])
        run_study(study, site, Selection(), open_executor(site, devices, 1, None), Console(stderr=True, quiet=quiet))
        return results(_NAME, out=folder)


@dataclass(frozen=True)
class _Loaded(Source):
    dataset: Dataset

    def load(self, data_folder: Path) -> Dataset:
        return self.dataset


@dataclass(frozen=True, kw_only=True)
class _InHand(NetworkSpec):
    module: nn.Module = field(compare=False)

    def factory(self) -> Any:
        return lambda: copy.deepcopy(self.module)


def _dataset(model: nn.Module, x: Any, y: Any, train: tuple[Any, Any] | None) -> Dataset:
    """A few images need not show every class, so the model says how many there are."""
    shape = from_arrays(x, [0] * len(x), classes=2).shape
    try:
        with torch.no_grad():
            classes = copy.deepcopy(model).float().cpu().eval()(torch.full((2, *shape), 0.5)).shape[1]
    except Exception as error:
        raise InputError(f"the model does not turn {shape} images into logits: {error}") from None
    x_train, y_train = train or (None, None)
    return from_arrays(x, y, x_train, y_train, classes)


def _threats(catalog: Registry, threat: str | Threat | Mapping[str, Any], eps: float | None) -> list[Threat]:
    overrides = table_of({} if eps is None else {"eps": eps}, _HERE)
    if isinstance(threat, str):
        return catalog.threats(threat, _HERE, overrides)
    return [fill(Threat, table_of(threat if isinstance(threat, Mapping) else vars(threat), _HERE).updated(overrides))]


def _attacks(catalog: Registry, attacks: AttackArgument | Sequence[AttackArgument]) -> dict[str, Attack]:
    found: dict[str, Attack] = {}
    for attack in [attacks] if isinstance(attacks, str | Step) else attacks:
        if isinstance(attack, str):
            found |= catalog.attacks(attack, _HERE)
        else:
            steps = [attack] if isinstance(attack, Step) else list(attack)
            chain = tuple(Plugin.holding(step, _HERE) for step in steps)
            check_order(chain, _HERE)
            name = "+".join(type(step).__name__ for step in steps)
            found[f"{name}-{len(found) + 1}" if name in found else name] = chain
    if not found:
        raise InputError("attacks must name at least one")
    return found
