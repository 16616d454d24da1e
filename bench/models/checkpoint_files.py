"""Weights as users save them. Loading is strict, and runs none of the code that a pickle asks for."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from bench.errors import InputError
from bench.models.unpickling import load_without_code

Weights = dict[str, Any]  # by dotted name

WRAPPERS = ("module", "_orig_mod")  # the names that DataParallel and torch.compile put around a module
CONVERT = "where you trust it and have its code, load it and run torch.save(model.state_dict(), 'weights.pt')"
NAMED_KEYS = 5
MAX_NESTING = 4


def load_weights(
    module: nn.Module,
    path: Path,
    entry: str | None = None,
    any_shape: Iterable[str] = (),
    rename: Callable[[str], str | None] = str,
) -> None:
    """Fill `module` from a safetensors or `torch.save` file.

    `entry` is the dotted place of the weights within it. The buffers named in `any_shape` take the file's shape.
    `rename` gives the module's name for one in the file, or None for a weight that has no effect.
    """
    try:
        expected = module.state_dict()
        entries = {
            place: {own: value for name, value in weights.items() if (own := rename(name)) is not None}
            for place, weights in _entries(_read(path))
        }
        weights = _choose(entries, expected) if entry is None else _under(entries, entry)
        for name in weights.keys() & any_shape:
            expected[name] = module.get_buffer(name).resize_(weights[name].shape)
        module.load_state_dict(_matched(weights, expected), strict=True)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def all_tensors(path: Path) -> dict[str, Tensor]:
    """Wherever in the file they lie, by their dotted names."""
    try:
        entries = dict(_entries(_read(path)))
        if not entries:
            raise InputError(f"holds no dictionary of weights; {CONVERT}")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    named = ((f"{place}.{name}", value) for place, weights in entries.items() for name, value in weights.items())
    return {name: value for name, value in named if isinstance(value, Tensor)}


def _read(path: Path) -> Mapping[Any, Any]:
    try:
        with path.open("rb") as file:
            start = file.read(256)
    except OSError as error:
        raise InputError(f"cannot read it ({error.strerror}); `checkpoint` must name a file of weights") from None
    if start.startswith(b"version https://git-lfs"):
        raise InputError("this is a Git LFS pointer, not the weights; fetch them with `git lfs pull`")
    is_safetensors = start[5:9] == b"\0\0\0{"  # the header's length in 64 bits, then the header
    if not is_safetensors and start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        raise InputError("this is a web page, not weights; open its link in a browser and download the file itself")
    if path.suffix == ".pt2":
        raise InputError(
            "this is an exported program, which holds code; where you trust it, have the function in `network` "
            "return torch.export.load(path).module(), and set `checkpoint: pretrained`"
        )
    try:
        content = load_file(path) if is_safetensors else load_without_code(path)
    except Exception as error:  # parsers raise almost anything on damaged bytes, and torch advises an unsafe load
        if "TorchScript" in str(error):
            raise InputError(
                "this is a TorchScript archive, which torch no longer opens; with an older torch, save its state_dict()"
            ) from None
        raise InputError(
            "not a whole safetensors or torch.save file. If it was cut short, copy it again. "
            f"If something else wrote it, such as pickle.dump: {CONVERT}"
        ) from None
    if isinstance(content, list | tuple):  # such as (weights, optimizer's state)
        return dict(enumerate(content))
    return content if isinstance(content, Mapping) else {}


def _entries(content: Mapping[Any, Any], place: tuple[str, ...] = ()) -> Iterator[tuple[str, Weights]]:
    """Every dictionary that holds tensors, by its dotted place. The top one's is empty."""
    if any(isinstance(value, Tensor) for value in content.values()):
        yield ".".join(place), {str(name): value for name, value in content.items()}
    if len(place) < MAX_NESTING:
        for name, value in content.items():
            if isinstance(value, Mapping):
                yield from _entries(value, (*place, str(name)))


def _choose(entries: dict[str, Weights], expected: Weights) -> Weights:
    if not entries:
        raise InputError(f"holds no dictionary of weights, so perhaps a whole pickled model or other object; {CONVERT}")
    wanted = set(map(_unwrapped, expected))
    fitting = [place for place, weights in entries.items() if not wanted.isdisjoint(map(_unwrapped, weights))]
    if len(fitting) > 1:
        raise InputError(f"holds several sets of weights; set `entry` to one of {_some(list(map(repr, fitting)))}")
    place = fitting[0] if fitting else max(entries, key=lambda place: len(entries[place]))
    # A prefix is never dropped unasked: what lies beside it may be a normalisation that the network needs.
    if not fitting and (prefixes := _prefixes(entries[place], expected)):
        choices = [repr(f"{place}.{prefix}".lstrip(".")) for prefix in prefixes]
        raise InputError(
            "the network's weights lie inside a larger module; "
            f"if the network needs nothing else from it, such as a normalisation, set `entry` to {' or '.join(choices)}"
        )
    return entries[place]


def _prefixes(weights: Weights, expected: Weights) -> list[str]:
    """The prefixes behind which all the expected names appear."""
    ending = "." + next(iter(expected), "")
    found = (name.removesuffix(ending) for name in weights if name.endswith(ending))
    return [prefix for prefix in found if all(f"{prefix}.{name}" in weights for name in expected)]


def _under(entries: dict[str, Weights], entry: str) -> Weights:
    if entry in entries:
        return entries[entry]
    flat = {f"{place}.{name}".lstrip("."): value for place in entries for name, value in entries[place].items()}
    if weights := {name.removeprefix(f"{entry}."): flat[name] for name in flat if name.startswith(f"{entry}.")}:
        return weights
    raise InputError(f"has no weights under '{entry}'; set `entry` to one of {_some(list(map(repr, entries)))}")


def _matched(weights: Weights, expected: Weights) -> Weights:
    """The weights under the module's own names. All is checked here, so a refused file leaves the module as it was."""
    own_names = {_unwrapped(name): name for name in expected}
    matched: Weights = {}
    unexpected = []
    for name, value in weights.items():
        own = name if name in expected else own_names.get(_unwrapped(name))
        if own is not None and own not in matched:
            matched[own] = value
        elif isinstance(value, Tensor):  # a number or a note beside the weights is no weight
            unexpected.append(name)
    # BatchNorm's step counter changes no output. Old files lack it, and torch's own strict load allows that.
    matched = {name: value for name, value in expected.items() if name.endswith("num_batches_tracked")} | matched
    tensors = {name: value for name, value in matched.items() if isinstance(expected[name], Tensor)}
    faults = {
        "missing from the file": [name for name in expected if name not in matched],
        "not in the network": unexpected,
        "of another shape": [
            f"{name} ({_shape(value)} in the file, {_shape(expected[name])} in the network)"
            for name, value in tensors.items()
            if _shape(value) != _shape(expected[name])
        ],
    }
    if lines := [f"\n  {fault}: {_some(names)}" for fault, names in faults.items() if names]:
        raise InputError("does not fit the network; check `network` and the number of classes" + "".join(lines))
    if broken := [name for name, value in tensors.items() if value.isnan().any()]:
        raise InputError(f"holds NaN in {_some(broken)}; use a checkpoint from before training diverged")
    return matched


def _unwrapped(name: str) -> str:
    *modules, last = name.split(".")
    return ".".join([*(module for module in modules if module not in WRAPPERS), last])


def _shape(value: object) -> object:
    return tuple(value.shape) if isinstance(value, Tensor) else "no tensor"


def _some(names: list[str]) -> str:
    return ", ".join(names[:NAMED_KEYS]) + (f" and {len(names) - NAMED_KEYS} more" if len(names) > NAMED_KEYS else "")
