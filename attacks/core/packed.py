"""Frozen convolutions on a CPU, whose weights are cast and laid out for oneDNN once per batch size, not in every pass.

That work is about half of a large network's pass on a few images. The operators are those of `torch.compile`.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from bench.defenses.core.network import Network
from bench.defenses.core.speedups import Speedup

_FEWEST_WEIGHTS = 2**16  # a smaller layer gains nothing
_ONEDNN = torch.ops.mkldnn
_NO_ACTIVATION: tuple[str, list[float], str] = ("none", [], "")


class _Packed:
    """Stands in for a layer's `_conv_forward`, so that its hooks and attributes stay."""

    def __init__(self, layer: nn.Conv2d) -> None:
        self.padding = [int(each) for each in layer.padding]
        self.geometry = layer.stride, layer.dilation, layer.groups
        self._source: tuple[object, ...] = ()

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        stride, dilation, groups = self.geometry
        learns = weight.requires_grad or (bias is not None and bias.requires_grad)
        if learns or x.ndim != 4 or not len(x) or torch.overrides.has_torch_function((x,)):  # a mode watches for conv2d
            return functional.conv2d(x, weight, bias, stride, self.padding, dilation, groups)
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype
        # The best layout depends on the batch size too, and weights in another make a pass up to six times as slow.
        if self._source != (source := (id(weight), weight._version, dtype, x.shape)):
            self._source, self._weight = source, weight.to(dtype)
            self._original = weight  # keeps its id from being used again
            self._forward = _ONEDNN._reorder_convolution_weight(self._weight, self.padding, *self.geometry, x.shape)
            self._backward: Tensor | None = None
        return _Convolution.apply(x.to(dtype), bias, self)  # type: ignore[no-any-return]

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        output: Tensor = _ONEDNN._convolution_pointwise(
            x, self._forward, bias, self.padding, *self.geometry, *_NO_ACTIVATION
        )
        return output

    def backward(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        stride, dilation, _ = self.geometry
        axes = zip(shape[2:], self._weight.shape[2:], self.padding, stride, dilation, strict=True)
        skipped = [(size + 2 * pad - gap * (kernel - 1) - 1) % step for size, kernel, pad, step, gap in axes]
        settings = (self.padding, skipped, *self.geometry)
        if self._backward is None:
            self._backward = _ONEDNN._reorder_convolution_transpose_weight(self._weight, *settings, gradient.shape)
        result: Tensor = _ONEDNN._convolution_transpose_pointwise(
            gradient, self._backward, None, *settings, *_NO_ACTIVATION
        )
        return result


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, bias: Tensor | None, packed: _Packed) -> Tensor:
        context.packed, context.shape = packed, x.shape
        return packed.forward(x, bias)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.packed.backward(gradient, context.shape), None, None


def packable(network: Network) -> list[nn.Conv2d]:
    layers = (each for each in network.modules() if type(each) is nn.Conv2d and each.weight.numel() >= _FEWEST_WEIGHTS)
    return [layer for layer in layers if layer.padding_mode == "zeros" and not isinstance(layer.padding, str)]


def _pack(network: Network) -> None:
    for layer in packable(network):
        vars(layer)["_conv_forward"] = _Packed(layer)


PACKED_WEIGHTS = Speedup("packed-weights", _pack)
