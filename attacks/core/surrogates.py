"""A gradient for any torch code, whatever it does to hide one (BPDA; Athalye, Carlini and Wagner 2018).

The code runs on tensors without a graph, just as it does when deployed, so it may detach them, hand them to NumPy or
take gradients of its own. Each operation is repeated on differentiable copies, here called shadows.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from bench.attacks.core.smooth_steps import SMOOTH_STEPS, along_index
from bench.defenses.core.defense import straight_through
from bench.defenses.core.gradients import allowing_backward
from bench.defenses.core.memory import is_out_of_memory

_NOT_REPEATED = {"__get__", "__set__", "size", "dim", "__len__", "requires_grad_", "detach_", "backward", "grad"}
_IN_PLACE = {"__setitem__", "__iand__", "__ior__", "__ifloordiv__", "__irshift__", "__ilshift__", "__imod__"}
# Parts of the names of operations that may draw. A recomputed module is one operation, called `forward`.
_RANDOM = ("rand", "uniform", "exponential", "multinomial", "dropout", "rrelu", "gumbel", "forward")
_RECENT = 32  # shadows with which a tensor of unknown origin is compared
_RELATED = 0.4  # their correlation
_FEWEST_VALUES = 16  # for a correlation to mean anything


def with_surrogate_gradients(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)`, with a gradient through `no_grad`, `detach`, step functions and code outside torch."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return function(x)
    source = x.detach().clone()
    mode = _Shadowing(source, x)
    with torch.no_grad(), mode:
        result = allowing_backward(function, source)
    shadow = mode.find(result)  # it may come straight from NumPy
    return result.detach() if shadow is None else shadow


class _Shadowing(TorchFunctionMode):
    def __init__(self, source: Tensor, shadow: Tensor) -> None:
        super().__init__()
        # By storage and not by tensor, so that views, `.data` and edits in place need no rules of their own.
        self._shadows: Any = WeakIdKeyDictionary()
        self._source, self._recent = shadow, deque[Tensor](maxlen=_RECENT)
        self._lost_track = False  # a shadowed tensor has become an array or indices
        self._attach(source, shadow)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", "forward"), kwargs or {}
        if name in _NOT_REPEATED:
            return func(*args, **kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if _is_dense(each)]
        with torch.inference_mode(False), torch.enable_grad():
            shadows = {id(each): found for each in tensors if (found := self.find(each)) is not None}
        if not shadows:
            return func(*args, **kwargs)
        self._recent.extend(shadows.values())
        in_place = (name[-1] == "_" != name[-2] or name in _IN_PLACE or bool(kwargs.get("inplace"))) and _is_dense(
            args[0]
        )
        before = (args[0].detach().clone(), *args[1:]) if in_place else args
        if in_place and id(args[0]) in shadows:
            shadows[id(before[0])] = shadows[id(args[0])]
        repeat = _Repeat(func, name, before, kwargs, shadows, in_place)
        is_random = any(part in name for part in _RANDOM)
        # It must make the same draws as the operation itself, and so goes first.
        early = repeat.on_same_draws(tensors[0].device) if is_random else None
        result = func(*args, **kwargs)
        outputs = [args[0]] if in_place else tree_leaves(result, is_leaf=lambda each: name == "tolist")
        known = () if in_place or "out" in kwargs else [each.untyped_storage() for each in tensors]
        new = [_is_dense(each) and not any(each.untyped_storage() is old for old in known) for each in outputs]
        self._lost_track |= isinstance(result, np.ndarray) or name == "tolist"
        if any(new):
            with torch.inference_mode(False), torch.enable_grad():
                repeated = repeat(outputs[0]) if early is None else early
                for position, output in enumerate(outputs):
                    found = repeated[position] if position < len(repeated) else None
                    if new[position]:
                        self._record(output, found, overwrites=not known)
        return result

    def _record(self, output: Tensor, shadow: object, overwrites: bool) -> None:
        if isinstance(shadow, Tensor) and shadow.requires_grad and shadow.shape == output.shape:
            self._attach(output, shadow)
        elif overwrites:
            self._attach(output, _as_float(output))
        else:
            self._lost_track |= not output.is_floating_point()

    def shadow(self, tensor: Tensor) -> Tensor | None:
        flat: Tensor | None = self._shadows.get(tensor.untyped_storage())
        if flat is None or len(flat) != _storage_length(tensor):  # which differs in a view as another type
            return None
        if tensor.is_contiguous() and tensor.numel() == len(flat):  # the backward pass of `as_strided` copies
            return flat.view(tensor.shape)
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _attach(self, tensor: Tensor, shadow: Tensor) -> None:
        storage, length = tensor.untyped_storage(), _storage_length(tensor)
        shadow = shadow.to(tensor.device, _float_type(tensor))
        order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])
        if tensor.numel() == length and tensor.permute(order).is_contiguous():
            flat = shadow.permute(order).contiguous().view(-1)
            self._shadows[storage] = flat.clone() if flat.storage_offset() else flat
            return
        whole = tensor.detach().as_strided((length,), (1,), 0)
        held = self.shadow(whole)
        flat = _as_float(whole) if held is None else held.clone()
        with suppress(RuntimeError):  # if its values overlap, as after `expand`
            flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).copy_(shadow)
            self._shadows[storage] = flat

    def find(self, tensor: Tensor) -> Tensor | None:
        """A tensor that comes back from NumPy or a codebook follows the recent one that it resembles most."""
        found = self.shadow(tensor)
        if found is not None or not self._lost_track or isinstance(tensor, nn.Parameter) or tensor.is_complex():
            return found
        alike = [each for each in (self._source, *self._recent) if each.shape == tensor.shape and not each.is_complex()]
        if not alike or tensor.numel() < _FEWEST_VALUES:
            return None
        values = torch.stack([each.detach().to(tensor.device).flatten().float() for each in (tensor, *alike)])
        values = values - values.mean(1, keepdim=True)
        products, squares = values[1:] @ values[0], values.square().sum(1)
        correlation, best = (products.abs() / (squares[0] * squares[1:]).sqrt()).nan_to_num(0, 0, 0).max(0)
        if correlation < _RELATED:
            return None
        slope = products[best] / squares[1 + best]
        self._attach(tensor, straight_through(_as_float(tensor), slope * alike[best].to(tensor.device)))
        return self.shadow(tensor)


class _Repeat:
    """One operation, on the shadows of its arguments."""

    def __init__(
        self,
        func: Callable[..., Any],
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        shadows: dict[int, Tensor],
        in_place: bool,
    ) -> None:
        self.func, self.name, self.args, self.shadows, self.in_place = func, name, args, shadows, in_place
        self.kwargs = {key: value for key, value in kwargs.items() if key != "out"}

    def __call__(self, output: Any) -> list[Any]:
        """The shadows of the outputs, of which `output` is the first."""
        step = SMOOTH_STEPS.get(self.name.strip("_"))
        if step and (found := self._attempt(step, self.shadows)):
            return [straight_through(_as_float(output), found[0].to(output.device).expand(output.shape))]
        if found := self._attempt(self.func, self.shadows):
            return found
        # Masks and indices have to stay as they are.
        indices = [each for each in tree_leaves(self.args) if id(each) in self.shadows and not each.is_floating_point()]
        floats = {key: value for key, value in self.shadows.items() if key not in map(id, indices)}
        found = self._attempt(self.func, floats) if indices and floats else []
        if not found and len(indices) == 1 and indices[0].dtype != torch.bool:
            (index,) = indices
            return self._attempt(
                lambda *_, **__: along_index(
                    lambda moved: self._call(self.func, {id(index): moved}), index, self.shadows[id(index)], output
                ),
                {},
            )
        return found

    def on_same_draws(self, device: torch.device) -> list[Any]:
        on_gpu = [device] if device.type == "cuda" else []
        with torch.random.fork_rng(on_gpu, device_type="cuda"), torch.inference_mode(False), torch.enable_grad():
            return self._attempt(self.func, self.shadows)

    def _attempt(self, func: Callable[..., Any], replacements: dict[int, Tensor]) -> list[Any]:
        """Empty unless an output has a gradient. An operation that refuses its shadows only ends their graph."""
        try:
            outputs = tree_leaves(self._call(func, replacements))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return []
        return outputs if _has_gradient(outputs) else []

    def _call(self, func: Callable[..., Any], replacements: dict[int, Tensor]) -> Any:
        def replaced(tensor: Tensor) -> Tensor:
            if id(tensor) in replacements:
                return replacements[id(tensor)]
            # A copy, since the code may overwrite a tensor that the backward pass needs.
            return tensor.detach() if isinstance(tensor, nn.Parameter) else tensor.detach().clone()

        args, kwargs = tree_map_only(Tensor, replaced, (self.args, self.kwargs))
        if not self.in_place:
            return func(*args, **kwargs)
        target = args[0].to(_float_type(args[0]) if _has_gradient(args) else args[0].dtype, copy=True)
        result = func(target, *args[1:], **kwargs)
        return target if self.name == "__setitem__" else result


def _has_gradient(values: object) -> bool:
    return any(isinstance(each, Tensor) and each.requires_grad for each in tree_leaves(values))


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized and value.numel() > 0


def _storage_length(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _float_type(tensor: Tensor) -> torch.dtype:
    return tensor.dtype if tensor.is_floating_point() or tensor.is_complex() else torch.float32


def _as_float(tensor: Tensor) -> Tensor:
    return tensor.detach().to(_float_type(tensor), copy=True)
