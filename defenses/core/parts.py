"""A defense's frozen parts: pretrained modules of its own, such as a denoiser or a detector."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import chain
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook, register_module_parameter_registration_hook

from bench.defenses.core.defense import Defense, Shape
from bench.defenses.core.modules import deep_copy, freeze, held
from bench.defenses.core.network import Network
from bench.defenses.core.seeding import seeded

CPU = torch.device("cpu")


def frozen_on[T](device: torch.device, root: T) -> T:
    """A copy of these defenses, with their parts frozen and on the device. Without parts, `root` itself."""
    _gather(root)
    moved: dict[int, Any] = {}
    for tensor in held(root, Tensor):
        values = tensor.detach().to(device, copy=True)
        moved[id(tensor)] = nn.Parameter(values, requires_grad=False) if isinstance(tensor, nn.Parameter) else values
    if not moved and not held(root, nn.Module):
        return root
    twin = deep_copy(root, moved)
    freeze(twin)
    return twin


def _gather(root: object) -> None:
    """Make the cached properties and class-level modules of the defenses in `root` attributes, where `held` looks."""
    for defense in held(root, Defense):
        for name, value in inspect.getmembers_static(defense):
            if name not in vars(defense) and isinstance(value, cached_property | nn.Module | Tensor):
                with seeded(CPU, "part", name), suppress(Exception):  # an error recurs where the property is used
                    vars(defense)[name] = getattr(defense, name)


@contextmanager
def freezing_others(known: object) -> Iterator[None]:
    """Freezes in place each module with weights that runs meanwhile and that `known` does not hold, such as a global.

    No copy of a defense can replace such a module, so from then on it moves to the device of its inputs.
    """
    seen = set(held(known, nn.Module))

    def adopt(module: nn.Module, arguments: object) -> None:
        if module not in seen and held(module, Tensor):
            seen.update(held(module, nn.Module))
            freeze(module)
            if _follow_inputs not in module._forward_pre_hooks.values():
                module.register_forward_pre_hook(_follow_inputs)

    with register_module_forward_pre_hook(adopt):
        yield


def _follow_inputs(module: nn.Module, arguments: tuple[Any, ...]) -> None:
    weight = next(chain(module.parameters(), module.buffers()), None)
    x = next((each for each in arguments if isinstance(each, Tensor) and each.ndim > 1), None)
    if weight is not None and x is not None and weight.device != x.device:
        module.to(x.device)


def adapted(defense: Defense, network: Network, shape: Shape) -> Network:
    """The network after `defense.adapt`. An added module that came with its weights is listed in `parts`."""
    if type(defense).adapt is Defense.adapt:
        return network
    defense, own = frozen_on(CPU, defense), set(network.parameters())
    own_tensors = {id(tensor): tensor for tensor in held(network, Tensor)}
    with _tracking_initialization() as initialized:
        network = defense.adapt(network, shape)

    def is_copy(weight: Tensor) -> bool:
        return any(weight.shape == other.shape and torch.equal(weight, other) for other in own | initialized)

    def is_part(module: nn.Module) -> bool:
        weights = set(module.parameters())
        is_loaded = initialized.isdisjoint(weights) and not all(map(is_copy, weights))
        is_fixed = weights & initialized and not any(weight.requires_grad for weight in weights)
        return own.isdisjoint(weights) and bool(is_loaded or is_fixed)

    network.fixed_weights = {name for name, weight in network.named_parameters() if not weight.requires_grad}
    network.parts = [] if is_part(network) else list(filter(is_part, network.modules()))  # something must be trained
    return deep_copy(network, own_tensors) if network.parts else network  # other networks may share a global part


def learned_weights(network: Network) -> set[nn.Parameter]:
    """Those that training or the classifier's checkpoint must give."""
    return set(network.parameters()).difference(*(part.parameters() for part in network.parts))


@contextmanager
def _tracking_initialization() -> Iterator[set[nn.Parameter]]:
    """Collects the weights that are made meanwhile, less those that are then loaded. Torch has no hook for loading."""
    initialized: set[nn.Parameter] = set()
    load = nn.Module.load_state_dict

    def loading(module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        result = load(module, *arguments, **keywords)
        initialized.difference_update(each for name, each in module.named_parameters() if name not in result[0])
        return result

    with (
        register_module_parameter_registration_hook(lambda module, name, weight: initialized.add(weight)),
        patch.object(nn.Module, "load_state_dict", loading),
    ):
        yield initialized
