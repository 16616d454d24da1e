"""Fast copies of frozen networks. The judge never uses them."""

import copy
from collections import Counter
from typing import Literal
from weakref import WeakKeyDictionary

import torch
from torch import fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from attacks.core.graphs import GraphedForward
from defenses.core.defense import Shape
from defenses.core.model import Model
from defenses.core.network import Network, has_fast_bfloat16

# fast: bfloat16 where the hardware has it. fine: float32, or TF32 on a GPU. exact: float32 everywhere.
Precision = Literal["fast", "fine", "exact"]

_copies: WeakKeyDictionary[Network, dict[tuple[bool, bool], Network]] = WeakKeyDictionary()


def tuned(model: Model, shape: Shape, precision: Precision) -> Model:
    """The same model on fast copies of its networks. Copies are kept, so do not edit a network after tuning it."""
    return model.with_networks(tuned_network(member.network, shape, precision) for member in model.members)


def tuned_network(network: Network, shape: Shape, precision: Precision) -> Network:
    on_gpu = network.device.type == "cuda"
    bfloat16 = precision == "fast" and has_fast_bfloat16(network.device)
    tf32 = on_gpu and precision != "exact"
    copies = _copies.setdefault(network, {})
    if (bfloat16, tf32) not in copies:
        fast = copy.deepcopy(network).freeze()
        _fold_batch_norms(fast.body)
        fast.freeze().prefer_channels_last(torch.zeros(2, *shape, device=network.device))
        fast.use_bfloat16 = bfloat16
        if on_gpu:
            fast.forward = GraphedForward(fast, tf32)  # type: ignore[method-assign]
        copies[bfloat16, tf32] = fast
    return copies[bfloat16, tf32]


def forget_copies() -> None:
    """Free the fast copies, and with them the memory of their CUDA graphs."""
    _copies.clear()


def batch_limit(shape: Shape, device: torch.device) -> int:
    """Images per pass: few enough to stay in a CPU's cache, or enough to fill a GPU."""
    pixels = shape[1] * shape[2]
    return max(64, 1024 * 32 * 32 // pixels) if device.type == "cuda" else max(4, 128 * 32 * 32 // pixels)


def _fold_batch_norms(body: nn.Module) -> None:
    """Merge each BatchNorm into the convolution that alone feeds it. The module tree keeps its names."""
    if any(module._forward_hooks or module._forward_pre_hooks for module in body.modules()):
        return  # tracing does not see what hooks do
    calls = [node for node in _trace(body).nodes if node.op == "call_module"]
    uses = Counter(node.target for node in calls)
    for node in calls:
        norm = body.get_submodule(node.target)
        if type(norm) is not nn.BatchNorm2d or norm.running_mean is None or not norm.affine:
            continue
        source = node.all_input_nodes[0]
        if source.op == "call_module" and len(source.users) == uses[source.target] == uses[node.target] == 1:
            convolution = body.get_submodule(source.target)
            if type(convolution) is nn.Conv2d:
                body.set_submodule(source.target, fuse_conv_bn_eval(convolution, norm))
                body.set_submodule(node.target, nn.Identity())


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        # A module with no BatchNorm inside need not be traceable.
        return not any(isinstance(child, nn.BatchNorm2d) for child in m.modules() if child is not m)


def _trace(body: nn.Module) -> fx.Graph:
    try:
        return _Tracer().trace(copy.deepcopy(body))  # a forward that keeps an activation would keep a proxy
    except Exception:  # any Python that branches on a tensor; such a network runs unfolded
        return fx.Graph()
