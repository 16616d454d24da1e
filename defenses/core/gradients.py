"""Gradients with respect to images, through any model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_MASKED = 1e3  # times the size of the two highest logits
_BELOW_THE_REST = 10


def input_gradient(value: Tensor, x: Tensor) -> Tensor:
    """The gradient of a scalar with respect to the leaf `x`. It is zero if no graph joins them."""
    if not (value.requires_grad and x.requires_grad):
        return torch.zeros_like(x)
    if not _has_reentrant_checkpoint(value.grad_fn):
        return torch.autograd.grad(value, x, materialize_grads=True)[0]
    x.grad = None
    value.backward()
    return torch.zeros_like(x) if x.grad is None else x.grad


def allowing_backward[T](function: Callable[[Tensor], T], x: Tensor) -> T:
    """`function(x)`, even under `no_grad` if it takes gradients of its own and expects them to be turned on."""
    if torch.is_grad_enabled():
        return function(x)
    try:
        return function(x.clone())
    except RuntimeError as error:
        if "does not require grad" not in str(error):
            raise
    with torch.enable_grad():
        result = function(x.detach().clone())
    return tree_map_only(Tensor, Tensor.detach, result)  # type: ignore[no-any-return]


def _has_reentrant_checkpoint(root: Any) -> bool:
    """Such a graph refuses `autograd.grad`, which elsewhere spares the gradients of a plugin's own weights."""
    seen, waiting = {None, root}, [root]
    while waiting:
        node = waiting.pop()
        if node.name() == "CheckpointFunctionBackward":
            return True
        parents = {parent for parent, _ in node.next_functions} - seen
        seen |= parents
        waiting += parents
    return False


def without_masks(logits: Tensor) -> Tensor:
    """A class that is masked with -inf, or with a value such as -1e9, moves to just below the others.

    Its label is as hopeless as before, but losses stay finite and the logits' spread keeps its meaning.
    """
    size = logits.detach().topk(2).values.abs().nan_to_num(posinf=0.0).amax(-1, keepdim=True)
    masked = logits < -_MASKED * (size + 1)
    lowest = logits.detach().masked_fill(masked, torch.inf).amin(-1, keepdim=True)
    return torch.where(masked, lowest - _BELOW_THE_REST, logits)
