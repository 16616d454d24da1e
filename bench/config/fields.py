"""Filling a dataclass from a registry entry. Its annotations are the schema."""

import dataclasses
import inspect
import json
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, get_args, get_type_hints

from pydantic import ValidationError
from torch import nn

from bench.config.document import Place, Table
from bench.config.spelling import respelled, validated
from bench.errors import unknown

_type_hints = lru_cache(get_type_hints)  # a registry asks for the same few classes a thousand times


def field_names(cls: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(cls) if field.init}


def fill[T](cls: type[T], table: Table, also_known: set[str] | None = None, given: Mapping[str, Any] = {}) -> T:
    """Raises InputError at the line of a key that is unknown, mistyped, or refused by the class itself."""
    values = read_fields(cls, table, also_known, given)
    try:
        return cls(**values)
    except (ValueError, TypeError) as error:
        raise blame(table, str(error)).error(str(error)) from None
    except dataclasses.FrozenInstanceError as error:
        advice = "write object.__setattr__(self, NAME, value), or make it a functools.cached_property"
        raise table.place.error(f"{cls.__name__} is frozen, and {error}; {advice}") from None
    except (Exception, SystemExit) as error:
        raise table.place.error(f"{cls.__name__} raised {type(error).__name__}: {error}") from None


def read_fields(cls: Any, table: Table, also_known: set[str] | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """The class's arguments. Those in `given` are taken from there, unread."""
    fields = [field for field in dataclasses.fields(cls) if field.init]
    hints, names = _hints(cls, table.place), field_names(cls)
    rest = next((field.name for field in fields if field.metadata.get("rest")), None)
    values = dict(given)
    for key, value in table.without(*given).items():
        if key in names and key != rest:
            values[key] = convert(value, hints[key], key, table.at(key))
        elif key in inspect.signature(cls).parameters and key not in names:
            raise table.at(key).error(
                f"only the fields of a dataclass count towards a result, and '{key}' is an argument of "
                f"{cls.__name__}.__init__; declare it as a field, and do the rest in __post_init__"
            )
        elif rest:
            values.setdefault(rest, {})[key] = json.loads(json.dumps(respelled(value, int | float | bool)))
        else:
            hint = f" (give it a type annotation and {cls.__name__} a @dataclass line)" if key in vars(cls) else ""
            raise table.at(key).error(unknown("key", key, names | (also_known or set())) + hint)
    for field in fields:
        if field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise table.place.error(f"'{field.name}' is missing")
    return values


def module_fields(cls: Any, table: Table) -> list[str]:
    """The entry's keys whose fields take torch modules."""

    def takes_modules(hint: Any) -> bool:
        return any(map(takes_modules, get_args(hint))) or (isinstance(hint, type) and issubclass(hint, nn.Module))

    hints = _hints(cls, table.place)
    return [key for key in table.only(field_names(cls)) if takes_modules(hints[key])]


def tidied(cls: Any, table: Table) -> Table:
    """The entry with each value in its standard spelling, to be shown or stored."""
    hints = _hints(cls, table.place)
    plain = table.only(field_names(cls)).without(*module_fields(cls, table))
    values = {key: respelled(value, hints[key]) for key, value in plain.items()}
    return Table(table | values, table.place, table.places)


def _hints(cls: Any, place: Place) -> dict[str, Any]:
    try:
        return _type_hints(cls)
    except NameError as error:
        raise place.error(f"the annotations of {cls.__name__} cannot be read: {error}; import it") from None


def blame(table: Table, message: str) -> Place:
    """The line of the first key that a message names."""
    return next((table.at(word) for word in re.findall(r"\w+", message) if word in table), table.place)


def convert(value: object, hint: Any, key: str, place: Place) -> Any:
    try:
        converted = validated(respelled(value, hint), hint)
    except ValidationError as error:
        problems = error.errors()
        wanted = dict.fromkeys(_wanted(problem["msg"], problem["loc"]) for problem in problems)
        found = problems[0]["input"]
        raise place.error(f"{key}: {' or '.join(wanted)}, but found {json.dumps(found, default=str)[:200]}") from None
    if isinstance(converted, Path) and not str(value).strip():  # it would mean the registry's own folder
        raise place.error(f"{key} is empty; give a path, or remove the key")
    return _with_absolute_paths(converted, place)


def _with_absolute_paths(value: Any, place: Place) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_with_absolute_paths(item, place) for item in value)
    if isinstance(value, dict):
        return {key: _with_absolute_paths(item, place) for key, item in value.items()}
    return place.resolve(value) if isinstance(value, Path) else value


def _wanted(message: str, location: tuple[int | str, ...]) -> str:
    if message.startswith(("Unexpected keyword", "Field required")):
        return f"{'unknown' if message[0] == 'U' else 'missing'} key '{location[-1]}'"
    message = message.replace("a valid array", "a list in [ ]").replace("a valid boolean", "true or false")
    return message.replace("Input should be ", "expected ").replace("a valid ", "").removeprefix("Value error, ")
