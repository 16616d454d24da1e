"""A matrix with every name resolved."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from bench.attacks.core.threat import Threat
from bench.config.catalog import NO_OVERRIDES, Attack, Registry, overridden
from bench.config.document import Place, Table, as_table, table_of
from bench.config.fields import convert, fill
from bench.config.models import ModelSpec, NetworkSpec
from bench.config.protocols import Protocol, read_protocol
from bench.config.tables import declared_table
from bench.errors import unknown
from bench.store.records import WORST_CASE

COMMAND_LINE = Place(Path("the command line"))
MAX_CELLS = 100_000


@dataclass(frozen=True, kw_only=True)
class Matrix:
    protocol: tuple[str, ...] = ()  # each adds its threat with `auto`, and they fix the data set and its order
    dataset: str | None = None
    recipe: str | None = None  # not needed if every defense brings its weights
    defenses: tuple[str, ...]
    threats: dict[str, tuple[str, ...]] = field(default_factory=dict)
    samples: int = 1000
    seeds: tuple[int, ...] = (0,)
    eps: float | tuple[float, ...] | None = None  # replaces that of every bounded Linf threat
    chunk: int | None = None  # images attacked and stored together
    overrides: dict[str, dict[str, Any]] = field(default_factory=dict)  # parameters for this matrix alone, by name
    title: str = ""
    note: str = ""
    tables: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.dataset is None and not self.protocol:
            raise ValueError("'dataset' is missing")
        if not self.threats and not self.protocol:
            raise ValueError("'threats' is missing, or must list at least one")
        for name in ("defenses", "seeds", "protocol" if self.protocol else "threats"):
            values = list(getattr(self, name))
            if not values or len(set(values)) < len(values):
                raise ValueError(f"{name} must list at least one, and each only once")
        for name in ("samples", "chunk"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1")
        if not all(0 <= seed < 2**63 for seed in self.seeds):
            raise ValueError("seeds must be from 0 to 2**63 - 1")


@dataclass(frozen=True)
class ModelEntry:
    """A model to evaluate."""

    name: str
    entry: str  # the registry's name, without a sweep's suffix
    spec: ModelSpec


@dataclass(frozen=True)
class AttackEntry:
    """An attack under a threat."""

    threat_name: str
    threat: Threat
    name: str
    entry: str
    attack: Attack
    samples: int
    limits: tuple[frozenset[str], ...] = ()  # it is run only on the defenses that all of these list

    def covers(self, model_entry: ModelEntry) -> bool:
        return all({model_entry.name, model_entry.entry} & names for names in self.limits)


@dataclass(frozen=True, kw_only=True)
class ResolvedMatrix:
    name: str
    dataset: str
    models: tuple[ModelEntry, ...]
    attacks: tuple[AttackEntry, ...]
    protocols: tuple[Protocol, ...] = ()
    chunk: int | None = None
    presentation: dict[str, Any] = field(default_factory=dict)  # stored for the report


def open_registry(file: Path | None) -> Registry:
    """The registry, with every entry of the user's file checked, used or not."""
    registry = Registry(file)
    checks: dict[str, Callable[[str, Place], object]] = {
        "datasets": registry.dataset,
        "recipes": registry.recipe,
        "defenses": registry.defenses,
        "threats": registry.threats,
        "attacks": registry.attacks,
        "protocols": lambda name, where: read_protocol(registry, name, where),
        "tables": lambda name, where: declared_table(registry, name, where),
        "matrices": lambda name, where: resolve(registry, name),
    }
    for section, entries in registry.own.items():
        for name in entries:
            checks[section](name, entries.at(name))
    return registry


def resolve(
    registry: Registry, name: str, samples: int | None = None, settings: Mapping[str, object] | None = None
) -> ResolvedMatrix:
    """`samples` replaces every sample count; `settings` are further overrides, such as {"pgd-50.steps": 10}."""
    by_entry: dict[str, dict[str, object]] = {}
    for path, value in (settings or {}).items():
        entry, _, parameter = path.rpartition(".")
        if not entry:
            raise COMMAND_LINE.error(f"'{path}' must name an entry and a parameter, as in pgd-50.steps")
        by_entry.setdefault(entry, {})[parameter] = value
    return _Resolver(registry, name, samples, table_of(by_entry, COMMAND_LINE)).resolved()


def protocol_attack(protocol: Protocol, prefix: str = "") -> AttackEntry:
    """Its threat goes by the protocol's name."""
    return AttackEntry(prefix + protocol.name, protocol.threat, "auto", "auto", protocol.attack(), protocol.samples)


def check_attack_name(name: str, where: Place) -> None:
    if name == WORST_CASE:
        raise where.error(f"'{WORST_CASE}' is the name of a summary row; call the attack something else")


class _Resolver:
    def __init__(self, registry: Registry, name: str, samples: int | None, settings: Table) -> None:
        self.registry, self.name, self.samples, self.settings = registry, name, samples, settings
        entry = registry.table("matrices", name, COMMAND_LINE)
        self.entry = entry.updated(settings.get("matrix", NO_OVERRIDES))
        self.fields = fill(Matrix, self.entry)
        self.declared: Table = self.entry.get("overrides", NO_OVERRIDES)
        self.overridable: set[str] = set()
        where = self.entry.at("protocol")
        self.protocols = tuple(read_protocol(registry, each, where) for each in self.fields.protocol)
        self.dataset = self.fields.dataset or self.protocols[0].dataset
        for each in self.protocols:
            if each.dataset != self.dataset:
                raise where.error(f"{each.name} is on {each.dataset}, and not on {self.dataset}")
            if each.order != self.protocols[0].order:
                raise where.error("these protocols differ in their `order`; give each a matrix")
            if each.name in self.fields.threats:
                raise where.error(f"a threat is called {each.name} too; rename one")

    def overrides(self, name: str) -> Table:
        self.overridable.add(name)
        declared = as_table(self.declared.get(name, NO_OVERRIDES), self.declared.at(name), name)
        return overridden(declared, self.settings.get(name, NO_OVERRIDES))

    def resolved(self) -> ResolvedMatrix:
        matrix = self.fields
        models = tuple(islice(self.models(), MAX_CELLS + 1))
        self.defense_names = {name for model_entry in models for name in (model_entry.name, model_entry.entry)}
        attacks = tuple(islice(self.attacks(), MAX_CELLS // len(models) + 1))
        if len(models) * len(attacks) > MAX_CELLS:
            raise self.entry.place.error(f"the matrix has more than {MAX_CELLS:,} cells; split it")
        for source, known in ((self.declared, self.overridable), (self.settings, self.overridable | {"matrix"})):
            for name in source.keys() - known:
                raise source.at(name).error(unknown("entry of this matrix", name, known))
        tables = {name: declared_table(self.registry, name, self.entry.at("tables")) for name in matrix.tables}
        protocols = {each.settings: self.threat_name(each) for each in self.protocols}
        presentation = {"title": matrix.title, "note": matrix.note, "tables": tables, "protocols": protocols}
        return ResolvedMatrix(
            name=self.name,
            dataset=self.dataset,
            protocols=self.protocols,
            models=models,
            attacks=attacks,
            chunk=matrix.chunk,
            presentation=json.loads(json.dumps(presentation)),
        )

    def models(self) -> Iterator[ModelEntry]:
        dataset = self.registry.dataset(self.dataset, self.entry.at("dataset"))
        if self.protocols:
            dataset = self.protocols[0].source(self.registry, self.entry.at("protocol"))
        for name in self.fields.defenses:
            points = self.registry.defenses(name, self.entry.at("defenses"), self.overrides(name))
            for label, defense in points.items():
                place = defense.plugin.entry.place
                recipe, network = None, defense.network
                if recipe_name := defense.origin.recipe or self.fields.recipe:
                    where = place if defense.origin.recipe else self.entry.at("recipe")
                    recipe, default_network = self.registry.recipe(recipe_name, where, self.overrides(recipe_name))
                    network = network if "network" in network else default_network.updated(network)
                elif not defense.origin.checkpoints:
                    raise self.entry.place.error(f"'{label}' has no checkpoint, so the matrix needs a `recipe`")
                spec = NetworkSpec.from_entry(network, place, given_weights=bool(defense.origin.files))
                for seed in self.fields.seeds:
                    model = ModelSpec(dataset, defense.plugin, spec, recipe, defense.origin, seed)
                    yield ModelEntry(label, name, model)

    def attacks(self) -> Iterator[AttackEntry]:
        for protocol in self.protocols:
            samples = self.samples or protocol.samples
            yield replace(protocol_attack(protocol), threat_name=self.threat_name(protocol), samples=samples)
        for threat_name, attack_names in self.fields.threats.items():
            where = self.entry["threats"].at(threat_name)
            if not attack_names or len(set(attack_names)) < len(attack_names):
                raise where.error(f"{threat_name} must list at least one attack, and each only once")
            for threat in self.threats(threat_name, where):
                for name in attack_names:
                    yield from self.attack_entries(threat_name, threat, name, where)

    def threat_name(self, protocol: Protocol) -> str:
        """A matrix that adds attacks under the protocol's very threat has one board for all, by its own name."""
        for name, attack_names in self.fields.threats.items():
            threat, *others = self.threats(name, self.entry["threats"].at(name))
            threat = replace(threat, knows=tuple(sorted({*threat.knows})))
            alike = [each for each in self.protocols if each.threat == threat]
            if alike == [protocol] and not others and "auto" not in attack_names:
                return name
        return protocol.name

    def threats(self, name: str, where: Place) -> list[Threat]:
        overrides = self.overrides(name).without("defenses")
        threats = self.registry.threats(name, where, overrides)
        if self.fields.eps is None or "eps" in overrides or threats[0].norm != "linf" or threats[0].eps is None:
            return threats
        return self.registry.threats(name, where, overrides.updated(self.entry.only({"eps"})))

    def attack_entries(self, threat_name: str, threat: Threat, name: str, where: Place) -> Iterator[AttackEntry]:
        check_attack_name(name, where)
        own = self.overrides(name)
        samples = convert(own.get("samples", self.fields.samples), int, "samples", own.at("samples"))
        if samples < 1:
            raise own.at("samples").error("samples must be at least 1")
        limits = tuple(self.limit(entry) for entry in (threat_name, name) if "defenses" in self.overrides(entry))
        for label, attack in self.registry.attacks(name, where, own.without("samples", "defenses")).items():
            yield AttackEntry(threat_name, threat, label, name, attack, self.samples or samples, limits)

    def limit(self, name: str) -> frozenset[str]:
        """The only defenses that a threat or an attack is run on."""
        entry = self.overrides(name)
        names = frozenset(convert(entry["defenses"], tuple[str, ...], "defenses", entry.at("defenses")))
        for missing in sorted(names - self.defense_names):
            raise entry.at("defenses").error(unknown("defense of this matrix", missing, self.defense_names))
        return names
