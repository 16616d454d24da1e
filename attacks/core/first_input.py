"""What a model's first layer receives, wherever the code that comes before it lives."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from bench.defenses.core.architectures import is_built_in
from bench.defenses.core.model import Classifier
from bench.defenses.core.modules import has_weights
from bench.defenses.core.network import Network


def first_input(member: Classifier, x: Tensor, rng: torch.Generator) -> Tensor:
    """No layer runs, so this costs only the preprocessing."""

    def stop(inputs: Tensor) -> Tensor:
        raise _Reached(inputs.float())

    try:
        return at_first_layer(stop, lambda: member(x.clone(), rng))
    except _Reached as reached:
        inputs: Tensor = reached.args[0]
    if inputs.numel() == x.numel():
        return inputs.reshape(x.shape)
    if inputs.ndim == x.ndim and 0 < len(inputs) < len(x):  # the model takes its batch in parts
        return torch.cat([first_input(member, part, rng) for part in x.split(len(inputs))])
    return inputs


def at_first_layer(change: Callable[[Tensor], Tensor], run: Callable[[], Tensor]) -> Tensor:
    first: list[nn.Module] = []

    def hook(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not first and inputs and isinstance(inputs[0], Tensor) and _is_layer(module):
            first.append(module)
        return (change(inputs[0]), *inputs[1:]) if module in first else None

    with register_module_forward_pre_hook(hook):  # type: ignore[arg-type]
        return run()


def _is_layer(module: nn.Module) -> bool:
    """A built-in network counts as one, since hooks inside it would miss a CUDA graph."""
    if isinstance(module, Network):
        return is_built_in(module.body)
    return has_weights(module) and not any(module.children())


class _Reached(Exception):
    """Ends a pass at the first layer, whose input it holds."""
