"""All that a module holds, including what torch does not register: plain lists, loose tensors and hooks' closures."""

import copy
import functools
import operator
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, cast

import torch
from torch import Tensor, nn

_ATOMS = {type(None), bool, int, float, str}


def held[T](root: object, kind: type[T], closures: bool = True) -> list[T]:
    """The objects of this kind that `root` reaches through attributes, containers and, if asked, closures."""
    seen, waiting = {id(root): root}, deque([root])
    while waiting:
        for part in _parts(waiting.popleft(), closures):
            if id(part) not in seen:
                seen[id(part)] = part
                if type(part) not in _ATOMS and not _is_empty(part):
                    waiting.append(part)
    return [each for each in seen.values() if isinstance(each, kind)]


def _parts(value: object, closures: bool) -> Iterator[object]:
    if isinstance(value, type | ModuleType | Tensor):
        return
    if isinstance(value, FunctionType):
        if closures:
            yield from (value.__defaults__, value.__kwdefaults__, *_contents(value.__closure__ or ()).values())
        return
    if isinstance(value, MethodType):
        yield value.__self__
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, dict):
        yield from value.values()
    elif isinstance(value, list | tuple | set | deque):
        yield from sorted(value, key=repr) if isinstance(value, set) else value  # in one order in every process
    yield from getattr(value, "__dict__", {}).values()


def _is_empty(value: object) -> bool:
    """Most of what a module holds are its empty tables of hooks, so walking and copying skip them."""
    return type(value) in (OrderedDict, dict, set) and not value


def _contents(cells: Iterable[CellType]) -> dict[int, object]:
    """By the cell's id. The cell of a name that is not bound is left out."""
    found = {}
    for cell in cells:
        with suppress(ValueError):
            found[id(cell)] = cell.cell_contents
    return found


def deep_copy[T](root: T, memo: dict[int, Any] | None = None) -> T:
    """`copy.deepcopy`, after which a hook or lambda that refers to the original refers to the copy."""
    memo = {} if memo is None else memo
    everything = held(root, object)
    for value in everything:
        if _is_empty(value):
            memo.setdefault(id(value), type(value)())
        elif isinstance(value, ModuleType):
            memo.setdefault(id(value), value)
        elif isinstance(value, Tensor) and not value.is_leaf:  # as pruning and kept activations leave them
            memo.setdefault(id(value), value.detach().clone())
    functions = [each for each in everything if isinstance(each, FunctionType) and id(each) not in memo]
    own = {id(each) for each in held(root, object, closures=False) if _is_mutable(each)} if functions else set()

    def is_own(value: object) -> bool:
        """Anything else may be shared with code that is not copied, such as the class's own methods."""
        return any(id(each) in own or isinstance(each, nn.Module) for each in held(value, object))

    def copy_if_own(value: object) -> object:
        return _with_twins(copy.deepcopy(value, memo), memo) if is_own(value) else value

    enclosed = _contents(cell for function in functions for cell in function.__closure__ or ())
    cells = {name: CellType() for name, value in enclosed.items() if is_own(value)}
    for function in functions:
        closure = tuple(cells.get(id(cell), cell) for cell in function.__closure__ or ())
        memo[id(function)] = twin = FunctionType(function.__code__, function.__globals__, closure=closure)
        vars(twin).update(vars(function))
    for function in functions:
        twin, keywords = memo[id(function)], function.__kwdefaults__ or {}
        twin.__defaults__ = tuple(map(copy_if_own, function.__defaults__ or ())) or None
        twin.__kwdefaults__ = {name: copy_if_own(value) for name, value in keywords.items()}
    for name, cell in cells.items():
        cell.cell_contents = copy_if_own(enclosed[name])
    result = copy.deepcopy(root, memo)
    if any(isinstance(value, FunctionType) for value in everything):
        for value in everything:
            if (copied := memo.get(id(value), value)) is not value:
                _insert_twins(copied, memo)
    return cast(T, _with_twins(result, memo))


def _insert_twins(copied: Any, memo: dict[int, Any]) -> None:
    """`copy.deepcopy` keeps a function without looking in the memo, so its twin has to be put in afterwards."""
    if isinstance(copied, functools.partial):
        state = copied.func, copied.args, copied.keywords, vars(copied)
        copied.__setstate__(_with_twins(state, memo))  # type: ignore[attr-defined]
    tables = [each for each in (copied, getattr(copied, "__dict__", None)) if isinstance(each, dict | list | deque)]
    for table in tables:
        for key, value in list(table.items() if isinstance(table, dict) else enumerate(table)):
            if (twin := _with_twins(value, memo)) is not value:
                table[key] = twin


def _with_twins(value: Any, memo: dict[int, Any]) -> Any:
    if isinstance(value, tuple):
        items = [_with_twins(item, memo) for item in value]
        return value if all(map(operator.is_, items, value)) else getattr(value, "_make", tuple)(items)
    return memo.get(id(value), value) if isinstance(value, FunctionType) else value


def _is_mutable(value: object) -> bool:
    is_code = isinstance(value, type | ModuleType | FunctionType)
    return not is_code and (isinstance(value, dict | list | set | deque) or hasattr(value, "__dict__"))


def has_weights(module: nn.Module) -> bool:
    """More than the scales and shifts of a normalisation."""
    return any(weight.ndim > 1 for weight in module.parameters())


def freeze(root: object) -> None:
    """Put every module that `root` holds in evaluation mode, with weights that take no gradient.

    Weights stay as they are if `root` holds an optimizer for them, as a model does that adapts at test time.
    """
    optimizers = held(root, torch.optim.Optimizer)
    adapted = {id(weight) for each in optimizers for group in each.param_groups for weight in group["params"]}
    for module in reversed(held(root, nn.Module)):  # parents last, since one may keep its dropout on
        with suppress(NotImplementedError):  # an exported program is fixed in the mode that it was exported in
            module.eval()
        for weight in module.parameters(recurse=False):
            weight.requires_grad_(weight.requires_grad and id(weight) in adapted)
