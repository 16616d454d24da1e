"""The shipped registry, with the entries that a user's file adds or replaces."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bench.attacks.core.steps import Perturb, Prepare, Step, Suite
from bench.attacks.core.threat import Threat
from bench.config.document import Place, Table, as_table, read_document
from bench.config.fields import convert, field_names, fill, module_fields, read_fields, tidied
from bench.config.imports import forget_local_modules
from bench.config.models import NetworkSpec, Origin, read_parts
from bench.config.plugin import Plugin
from bench.datasets.base import Source
from bench.defenses.core.defense import Defense
from bench.defenses.core.recipe import Recipe
from bench.errors import unknown

SHIPPED = Path(__file__).with_name("shipped.yaml")
SECTIONS = {
    "datasets": "dataset",
    "recipes": "recipe",
    "defenses": "defense",
    "threats": "threat",
    "attacks": "attack",
    "protocols": "protocol",
    "tables": "table",
    "matrices": "matrix",
}
MAX_SWEEP = 1_000
MAX_POINTS = 100_000  # of all the sweeps in one file
NO_OVERRIDES = Table({}, Place(SHIPPED))
_NETWORK_KEYS = field_names(NetworkSpec) - {"arguments", "place"}
_HARNESS_KEYS = frozenset(field_names(Origin) | _NETWORK_KEYS | {"sweep"})  # in a defense's entry

Attack = tuple[Plugin[Step], ...]


@dataclass(frozen=True)
class DefenseEntry:
    plugin: Plugin[Defense]
    origin: Origin
    network: Table  # keys that replace the recipe's


class Registry:
    """Entries are checked as they are asked for. `where` is the place to blame for an unknown name."""

    def __init__(self, file: Path | None = None) -> None:
        forget_local_modules()
        self.own = _read_sections(file) if file else {}
        shipped = shipped_sections()
        self.sections = {
            name: shipped.get(name, NO_OVERRIDES).updated(self.own.get(name, NO_OVERRIDES)) for name in SECTIONS
        }

    def entry(self, section: str, name: str, where: Place) -> Any:
        if name not in self.sections[section]:
            raise where.error(unknown(SECTIONS[section], name, self.sections[section]))
        return self.sections[section][name]

    def table(self, section: str, name: str, where: Place) -> Table:
        return as_table(self.entry(section, name, where), self.sections[section].at(name), f"'{name}'")

    def dataset(self, name: str, where: Place) -> Plugin[Source]:
        return _checked(Plugin("datasets", Source, self.table("datasets", name, where)))

    def recipe(self, name: str, where: Place, overrides: Table = NO_OVERRIDES) -> tuple[Recipe, Table]:
        """The recipe, and its keys that describe the network."""
        entry = self.table("recipes", name, where).updated(overrides)
        return fill(Recipe, entry.without(*_NETWORK_KEYS), _NETWORK_KEYS), entry.only(_NETWORK_KEYS)

    def defenses(self, name: str, where: Place, overrides: Table = NO_OVERRIDES) -> dict[str, DefenseEntry]:
        """One defense, or one per point of its sweep."""
        entry = overridden(self.table("defenses", name, where), overrides)
        points = _sweep(entry, lambda point: Plugin("defenses", Defense, point).cls)
        return {name + suffix: _defense_entry(entry) for suffix, entry in points.items()}

    def threats(self, name: str, where: Place, overrides: Table = NO_OVERRIDES) -> list[Threat]:
        """One threat, or one per value of its `eps`."""
        entry = self.table("threats", name, where).updated(overrides)
        if not isinstance(entry.get("eps"), list):
            return [fill(Threat, entry)]
        points = _sweep(entry.updated(Table({"sweep": entry.only({"eps"})}, entry.at("eps"))), lambda _: Threat)
        return [fill(Threat, point) for point in points.values()]

    def attacks(self, name: str, where: Place, overrides: Table = NO_OVERRIDES) -> dict[str, Attack]:
        """One chain, or one per point of its steps' sweeps. An override goes to the last step that takes it."""
        entry, place = self.entry("attacks", name, where), self.sections["attacks"].at(name)
        steps = [as_table(step, place, "a step") for step in (entry if isinstance(entry, list) and entry else [entry])]
        for key in overrides:
            takers = (index for index, step in enumerate(steps[:-1]) if _takes(step, key))
            index = -1 if not steps[1:] or _takes(steps[-1], key) else max(takers, default=-1)
            steps[index] = overridden(steps[index], overrides.only({key}))
        sweeps = [_sweep(step, lambda point: Plugin("attacks", Step, point).cls) for step in steps]
        _limit(math.prod(map(len, sweeps)), place)
        chains = {}
        for point in itertools.product(*(sweep.items() for sweep in sweeps)):
            chain: Attack = tuple(self._step(step) for _, step in point)
            check_order(chain, place)
            chains[name + "".join(suffix for suffix, _ in point)] = chain
        return chains

    def _step(self, entry: Table) -> Plugin[Step]:
        """A suite's `stages` lists other attacks of the registry, which it then runs beside its own."""
        plugin = Plugin[Step]("attacks", Step, entry, frozenset({"sweep"}))
        if "stages" not in entry or not issubclass(plugin.cls, Suite):
            return plugin
        place = entry.at("stages")
        for name in convert(entry["stages"], tuple[str, ...], "stages", place):
            listed = self.entry("attacks", name, place)
            last = as_table(listed[-1] if isinstance(listed, list) and listed else listed, place, "a step")
            if not issubclass(Plugin("attacks", Step, last).cls, Perturb):
                raise place.error(f"a stage must end in one attack that makes images, and '{name}' does not")
            plugin.stages |= self.attacks(name, place)
        return plugin if plugin.stages else replace(plugin, entry=entry.without("stages"))


def overridden(entry: Table, overrides: Table) -> Table:
    """An override of a swept parameter narrows the sweep to that value, since the sweep would otherwise undo it."""
    if isinstance(sweep := entry.get("sweep"), Table):
        pinned = Table({key: [value] for key, value in overrides.only(sweep).items()}, sweep.place, overrides.places)
        entry = Table({**entry, "sweep": sweep.updated(pinned)}, entry.place, entry.places)
    return entry.updated(overrides)


def _defense_entry(entry: Table) -> DefenseEntry:
    plugin = Plugin[Defense]("defenses", Defense, entry.without(*_HARNESS_KEYS), _HARNESS_KEYS)
    for key in sorted(entry.keys() & _HARNESS_KEYS & field_names(plugin.cls)):  # the plugin would keep its default
        raise entry.at(key).error(
            f"'{key}' is a field of {plugin.cls.__name__} and a key of every defense's entry; rename the field"
        )
    plugin.parts = {key: read_parts(entry[key], key, entry.at(key)) for key in module_fields(plugin.cls, entry)}
    if plugin.parts:  # it is made once its modules are
        read_fields(plugin.cls, plugin.entry.without("use"), set(_HARNESS_KEYS), plugin.parts)
    return DefenseEntry(
        plugin if plugin.parts else _checked(plugin), Origin.from_entry(entry), entry.only(_NETWORK_KEYS)
    )


def check_order(chain: Attack, place: Place) -> None:
    *earlier, last = (step.instance for step in chain)
    if not all(isinstance(step, Prepare) for step in earlier) or not isinstance(last, Prepare | Perturb | Suite):
        raise place.error("only the last step of a chain may make images; put steps that find keys or weights first")
    if earlier and isinstance(last, Suite):
        raise place.error("`auto` chooses its own steps, so it cannot be part of a chain")


def shipped_sections() -> dict[str, Table]:
    return _read_sections(SHIPPED)


def _takes(step: Table, key: str) -> bool:
    return key in step or key in field_names(Plugin("attacks", Step, step).cls)


def _read_sections(file: Path) -> dict[str, Table]:
    document = read_document(file)
    for name in document:
        if name not in SECTIONS:
            raise document.at(name).error(unknown("section", name, SECTIONS))
    if (points := _points(document)) > MAX_POINTS:
        raise Place(file).error(f"its sweeps have {points:,} points in all, and the limit is {MAX_POINTS:,}")
    return {name: as_table(part, document.at(name), name) for name, part in document.items() if part is not None}


def _points(value: object) -> int:
    """Counted without building them. A sweep that is too large by itself is left to be refused at its line."""
    if isinstance(value, list):
        return sum(map(_points, value))
    if not isinstance(value, Table):
        return 0
    if isinstance(sweep := value.get("sweep"), Table):
        return min(math.prod(len(each) for each in sweep.values() if isinstance(each, list)), MAX_SWEEP)
    return sum(map(_points, value.values()))


def _checked(plugin: Plugin[Any]) -> Plugin[Any]:
    plugin.instance  # noqa: B018 (building it is the check)
    return plugin


def _sweep(entry: Table, class_of: Callable[[Table], Any]) -> dict[str, Table]:
    """The entry at each point of its `sweep:`, by the suffix of that point's name."""
    if "sweep" not in entry:
        return {"": entry}
    sweep = as_table(entry["sweep"], entry.at("sweep"), "sweep")
    lists = [values if isinstance(values, list) else [values] for values in sweep.values()]
    for key, values in zip(sweep, lists, strict=True):
        if not values:
            raise sweep.at(key).error(f"{key}: a sweep needs a list of values, such as [2, 4, 8]")
    _limit(math.prod(map(len, lists)), sweep.place)
    points = {}
    for chosen in itertools.product(*lists):
        point = Table(dict(zip(sweep, chosen, strict=True)), sweep.place, sweep.places)
        point = tidied(class_of(entry.updated(point)), point)
        suffix = "[" + ",".join(f"{key}={_label(value)}" for key, value in point.items()) + "]"
        if suffix in points:
            raise sweep.place.error(f"the sweep holds {suffix} twice; remove one")
        points[suffix] = entry.without("sweep").updated(point)
    return points


def _label(value: object) -> str:
    if isinstance(value, list):
        return "+".join(map(_label, value))
    if isinstance(value, Table):
        return "+".join(f"{key}={_label(item)}" for key, item in value.items())
    return f"{value:g}" if isinstance(value, float) else str(value).lower() if isinstance(value, bool) else str(value)


def _limit(points: int, place: Place) -> None:
    if points > MAX_SWEEP:
        raise place.error(f"this sweep has {points:,} points, and the limit is {MAX_SWEEP:,}")
