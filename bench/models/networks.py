"""Building the network that a registry entry names."""

import inspect
from importlib.metadata import version
from pathlib import Path

import torch
from torch import nn

from bench.datasets.base import Dataset
from bench.errors import InputError
from bench.identity import source_digest
from bench.models.checkpoint_files import load_weights
from bench.models.spec import TIMM, NetworkSpec, Normalization
from defenses.core.architectures import ARCHITECTURES
from defenses.core.defense import Defense
from defenses.core.network import Network

_NONE = Normalization((0.0,), (1.0,))


def network_identity(spec: NetworkSpec) -> tuple[object, ...]:
    """What the entry says, without the path of a user's file."""
    return spec.network.rpartition(":")[2], spec.normalize, spec.pretrained


def network_code(spec: NetworkSpec) -> str:
    if spec.network.startswith(TIMM):
        return version("timm")
    return source_digest((ARCHITECTURES.get(spec.network) or spec.factory()).__module__)


def build_network(
    spec: NetworkSpec,
    dataset: Dataset,
    defense: Defense,
    checkpoint: Path | None = None,
    entry: str | None = None,
    pretrained: bool = True,
) -> Network:
    """A frozen network on the CPU. Turn `pretrained` off where other weights will replace the published ones."""
    of_dataset = Normalization(dataset.mean, dataset.std)
    body, usual = _body(spec, dataset, of_dataset, pretrained and spec.pretrained and not checkpoint)
    chosen = spec.normalize or usual
    if not isinstance(chosen, Normalization):
        chosen = {"none": _NONE, "dataset": of_dataset, "stored": usual}[chosen]
    if len(chosen.mean) not in (1, dataset.shape[0]):
        raise spec.place.error(f"normalize has {len(chosen.mean)} channels, and the images have {dataset.shape[0]}")
    network = defense.adapt(Network(body, chosen.mean, chosen.std), dataset.shape)
    if checkpoint:
        load_weights(network if spec.normalize == "stored" else network.body, checkpoint, entry)
    return network.float().cpu().freeze()


def check_fit(network: Network, spec: NetworkSpec, dataset: Dataset) -> None:
    """Refuse a network that does not map this data set's images to one logit per class."""
    shape = " x ".join(map(str, dataset.shape))
    try:
        with torch.no_grad():
            logits = network(torch.full((2, *dataset.shape), 0.5))
    except Exception as error:
        raise spec.place.error(f"{spec.network} does not turn {shape} images into logits: {error}") from None
    if logits.shape != (2, len(dataset.classes)):
        found = " x ".join(map(str, logits.shape[1:])) or "1"
        classes = len(dataset.classes)
        raise spec.place.error(f"{spec.network} has {found} outputs, and the data set has {classes} classes")


def _body(
    spec: NetworkSpec, dataset: Dataset, of_dataset: Normalization, pretrained: bool
) -> tuple[nn.Module, Normalization]:
    """The module, and the normalisation that it gets unless the entry names another."""
    if spec.network in ARCHITECTURES:
        return ARCHITECTURES[spec.network](dataset.shape, len(dataset.classes)), of_dataset
    if spec.network.startswith(TIMM):
        return _timm_body(spec, dataset, of_dataset, pretrained)
    make = spec.factory()
    offered = {"shape": dataset.shape, "classes": len(dataset.classes)}
    try:
        body = make(**{name: value for name, value in offered.items() if name in inspect.signature(make).parameters})
    except Exception as error:
        raise spec.place.error(f"{spec.network} raised {type(error).__name__}: {error}") from None
    if not isinstance(body, nn.Module):
        raise spec.place.error(f"{spec.network} must return a torch.nn.Module, not {type(body).__name__}")
    return body, _NONE


def _timm_body(
    spec: NetworkSpec, dataset: Dataset, of_dataset: Normalization, pretrained: bool
) -> tuple[nn.Module, Normalization]:
    import timm  # takes seconds

    name, channels = spec.network.removeprefix(TIMM), dataset.shape[0]
    try:
        body = timm.create_model(name, pretrained, num_classes=len(dataset.classes), in_chans=channels)
    except (RuntimeError, OSError) as error:
        raise InputError(f"timm could not make {name}: {error}") from None
    published = timm.data.resolve_model_data_config(body)  # type: ignore[attr-defined,no-untyped-call]
    return body, Normalization(published["mean"], published["std"]) if channels == 3 else of_dataset
