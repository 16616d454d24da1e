"""Reading YAML into plain values that remember their lines."""

import math
import re
import warnings
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError, YAMLWarning
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from bench.errors import InputError

MAX_BYTES = 1_000_000
MAX_DEPTH = 20
MAX_VALUES = 200_000  # counted with aliases expanded
MAX_CHARACTERS = 10 * MAX_BYTES  # likewise

_NUMBER = r"(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_FRACTION = re.compile(rf"([-+]?{_NUMBER})(?:\s*/\s*({_NUMBER}))?")
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_PLAIN_TAGS = {
    f"tag:yaml.org,2002:{kind}"
    for kind in ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "merge", "value", "yaml")
}
_FIXES = {
    "'\\t'": "indent with spaces",
    "'`'": "remove the Markdown fence",
    "double-quoted": "write a path with / or in single quotes",
    "mapping values are not allowed": "check the indentation, and quote any text that holds a colon",
}


class Place(NamedTuple):
    file: Path
    line: int | None = None

    def error(self, message: str) -> InputError:
        return InputError(f"{self.file}, line {self.line}: {message}" if self.line else f"{self.file}: {message}")

    def resolve(self, path: str | Path) -> Path:
        """A path is relative to the file that names it."""
        try:
            return (self.file.parent / Path(path).expanduser()).resolve()
        except (ValueError, RuntimeError, OSError) as error:
            raise self.error(f"{str(path)[:200]!r} is not a usable path: {error}") from None


class Table(dict[str, Any]):
    """A mapping that knows its own file and line, and those of each key."""

    def __init__(self, values: dict[str, Any], place: Place, places: dict[str, Place] | None = None) -> None:
        super().__init__(values)
        self.place = place
        self.places = places or {}

    def at(self, key: str) -> Place:
        return self.places.get(key, self.place)

    def only(self, keys: Any) -> "Table":
        return Table({key: value for key, value in self.items() if key in keys}, self.place, self.places)

    def without(self, *keys: str) -> "Table":
        return self.only(self.keys() - set(keys))

    def updated(self, other: "Table") -> "Table":
        return Table({**self, **other}, self.place, self.places | {key: other.at(key) for key in other})


def as_table(value: object, place: Place, what: str) -> Table:
    if not isinstance(value, Table):
        raise place.error(f"{what} must be a mapping such as {{key: value}}, not {value!r}")
    return value


def table_of(values: Mapping[str, Any], place: Place) -> Table:
    """Values that come from Python or the command line, as if a file had given them."""
    return Table({str(key): _plain(value, place) for key, value in values.items()}, place)


def _plain(value: Any, place: Place) -> object:
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's and torch's
    if isinstance(value, Mapping):
        return table_of(value, place)
    if isinstance(value, list | tuple | range | set | frozenset):
        return [_plain(item, place) for item in (sorted(value) if isinstance(value, set | frozenset) else value)]
    if isinstance(value, str | int | float | None):
        return value
    return str(value) if isinstance(value, Path) else float(value)  # such as a Fraction


class _Integer(int):
    text: str  # as typed, since a name or title such as 007 or 1.10 looks like a number


class _Real(float):
    text: str


def read_number(text: str) -> int | float:
    """Not by YAML's rules, under which 8/255 is text and 010 may be 8. Raises ValueError unless finite."""
    if not (match := _FRACTION.fullmatch(text)) or float(match[2] or 1) == 0:
        raise ValueError(text)
    whole = re.fullmatch(r"[-+]?[\d_]+", text)
    number = _Integer(text) if whole else _Real(float(match[1]) / float(match[2] or 1))
    if not whole and not math.isfinite(number):
        raise ValueError(text)
    number.text = text
    return number


def read_document(path: Path, what: str = "a registry") -> Table:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise Place(path).error(f"{what} may hold at most {MAX_BYTES:,} bytes")
        text = path.read_bytes()
    except OSError as error:
        raise Place(path).error(str(error.strerror)) from None
    document = parse(text, path)
    if isinstance(document, str):  # not quoted back, since it may be a key file given by mistake
        raise Place(path, 1).error(f"{what} must be a mapping such as {{key: value}}, not plain text")
    return Table({}, Place(path)) if document is None else as_table(document, Place(path, 1), what)


@lru_cache
def _compose(text: bytes | str) -> Any:
    """Cached, since composing the shipped registry takes longer than a small `bench.evaluate`."""
    with warnings.catch_warnings(action="ignore", category=YAMLWarning):
        return YAML(typ="safe", pure=True).compose(text)


def parse(text: bytes | str, path: Path) -> Any:
    try:
        root = _compose(text)
    except MarkedYAMLError as error:
        hint = next((f"; {fix}" for sign, fix in _FIXES.items() if sign in f"{error.context} {error.problem}"), "")
        if b"\xc2\xa0" in (text.encode() if isinstance(text, str) else text):
            hint += "; the file holds no-break spaces, which YAML does not read as spaces"
        raise Place(path, error.problem_mark.line + 1).error(f"not valid YAML: {error.problem}{hint}") from None
    except YAMLError as error:
        raise Place(path).error(f"not UTF-8 text; save it as UTF-8 ({str(error).splitlines()[0]})") from None
    except (ValueError, OverflowError, AssertionError) as error:  # how the library refuses some escapes and versions
        raise Place(path).error(f"not valid YAML: {error}") from None
    except RecursionError:
        raise Place(path).error(f"nested deeper than {MAX_DEPTH} levels") from None
    return Table({}, Place(path)) if root is None else _Reader(path).value(root, 0)


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.count = self.characters = 0

    def place(self, node: Node) -> Place:
        return Place(self.path, node.start_mark.line + 1)

    def value(self, node: Node, depth: int) -> Any:
        self.count += 1
        if depth > MAX_DEPTH:
            raise self.place(node).error(f"nested deeper than {MAX_DEPTH} levels")
        if self.count > MAX_VALUES:
            raise self.place(node).error(f"more than {MAX_VALUES:,} values once aliases are expanded")
        if node.tag not in _PLAIN_TAGS:
            raise self.place(node).error(f"the tag {node.tag} is not read here; remove it")
        if isinstance(node, ScalarNode):
            self.count_characters(node)
            return self.scalar(node)
        if isinstance(node, MappingNode):
            return self.table(node, depth)
        return [self.value(item, depth + 1) for item in node.value]

    def count_characters(self, node: ScalarNode) -> None:
        self.characters += len(node.value)
        if self.characters > MAX_CHARACTERS:
            raise self.place(node).error(f"more than {MAX_CHARACTERS:,} characters once aliases are expanded")

    def table(self, node: MappingNode, depth: int) -> Table:
        table = Table({}, self.place(node))
        for key, value in node.value:
            place = self.place(key)
            if not isinstance(key, ScalarNode):
                raise place.error("a key must be plain text")
            self.count_characters(key)
            if key.value in table:
                raise place.error(f"'{key.value}' is given twice, first on line {table.at(key.value).line}; remove one")
            if ":" in key.value and not value.value:
                raise place.error(f"'{key.value}' needs a space after its colon")
            if depth and value.value == "" and not value.style:  # only a section may be empty
                raise place.error(f"{key.value} has no value; give one, or remove the key")
            table[key.value], table.places[key.value] = self.value(value, depth + 1), place
        merged = table.pop("<<", [])
        for base in merged if isinstance(merged, list) else [merged]:  # the first wins, as in YAML 1.1
            joined = as_table(base, table.at("<<"), "what << merges").updated(table)
            table = Table(joined, table.place, joined.places)
        return table

    def scalar(self, node: ScalarNode) -> Any:
        text: str = node.value
        if node.style:  # quoted
            return text
        if text.lower() in _WORDS:
            return _WORDS[text.lower()]
        try:
            return read_number(text) if _FRACTION.fullmatch(text) else text
        except ValueError:
            raise self.place(node).error(f"{text[:40]} is not a finite number") from None
