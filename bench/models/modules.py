"""A user's module as the harness needs it: bare, copyable, and wholly movable between devices and precisions."""

import copy
from collections.abc import Iterator

from torch import Tensor, nn

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def plain_copy(module: nn.Module) -> nn.Module:
    """`plain` for a module that must stay as it is."""
    module = _unwrapped(module)
    # Pruning, weight_norm and kept activations leave tensors with a history, which `deepcopy` refuses.
    detached = {id(value): value.detach().clone() for _, _, value in _loose_tensors(module)}
    return plain(copy.deepcopy(module, detached))


def plain(module: nn.Module) -> nn.Module:
    """Drop the wrappers of DataParallel and torch.compile, and make a buffer of a tensor such as `self.mean`."""
    module = _unwrapped(module)
    for parent in module.modules():
        for name, child in list(parent.named_children()):
            if _unwrapped(child) is not child:
                setattr(parent, name, _unwrapped(child))
    for owner, name, value in list(_loose_tensors(module)):
        delattr(owner, name)
        owner.register_buffer(name, value.detach(), persistent=False)
    return module


def _unwrapped(module: nn.Module) -> nn.Module:
    inner = module.module if isinstance(module, _PARALLEL) else module._modules.get("_orig_mod")
    return module if inner is None else _unwrapped(inner)


def _loose_tensors(module: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Those that are plain attributes, which `Module.to` leaves behind."""
    for owner in module.modules():
        yield from ((owner, name, value) for name, value in vars(owner).items() if isinstance(value, Tensor))
