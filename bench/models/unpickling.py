"""Reading a `torch.save` file without importing or calling anything that it names."""

import pickle
import warnings
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

_BUILDERS: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "torch.Size": torch.Size,
    "torch.serialization._get_layout": torch.serialization._get_layout,
    "torch._utils._rebuild_tensor": torch._utils._rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_tensor_v3": torch._utils._rebuild_tensor_v3,
    "torch._utils._rebuild_sparse_tensor": torch._utils._rebuild_sparse_tensor,
    # Of a parameter, a subclass or another device's tensor, only the values are kept.
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda build, _, arguments, state: build(*arguments),
}


def load_without_code(path: Path) -> object:
    """Tensors and plain containers as they were saved, and a placeholder for every other object."""
    with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
        try:
            # This must come first: it refuses tar archives, which the call below would open.
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:  # other objects, or another protocol than 2
            file.seek(0)
        restricted = SimpleNamespace(
            __name__=__name__, Unpickler=_Unpickler, load=lambda file, **options: _Unpickler(file, **options).load()
        )
        return torch.load(file, map_location="cpu", pickle_module=restricted, weights_only=False, encoding="latin1")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if builder := _BUILDERS.get(f"{module}.{name}"):
            return builder.__call__  # unlike the function itself, it has no attributes that a pickle could set
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        return _Placeholder


class _Placeholder(dict[object, object]):
    """Takes whatever a pickle does to an object. It keeps only items, since a subclass of dict may hold the weights."""

    dump_patches = False  # torch asks this of a module's class, in files from before version 1.6
    dtype = torch.uint8  # and this of an untyped storage's

    def _ignore(self, *arguments: object, **options: object) -> None:
        pass

    __init__ = __setstate__ = append = extend = _ignore

    def __call__(self, *arguments: object) -> object:
        return _Placeholder()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)
