"""A plugin as the registry names it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

from bench.config.builtin import BUILTIN
from bench.config.document import Place, Table
from bench.config.fields import fill
from bench.config.imports import load_object
from bench.config.spelling import known_as
from bench.defenses.core.parts import CPU
from bench.defenses.core.seeding import seeded
from bench.errors import unknown


@dataclass(eq=False)
class Plugin[T]:
    """An entry with `use:` and parameters. It travels to workers as that text, and each imports it anew."""

    section: str
    base: type[Any]
    entry: Table
    also_known: frozenset[str] = frozenset()  # keys that bench itself takes from the entry, for "did you mean"
    stages: dict[str, tuple["Plugin[Any]", ...]] = field(default_factory=dict)  # the chains that its `stages` names
    parts: dict[str, Any] = field(default_factory=dict)  # a defense's fields that name modules, as `PartSpec`s
    modules: dict[str, Any] = field(default_factory=dict)  # those modules, once a `ModelLoader` has built them

    @classmethod
    def holding(cls, instance: T, place: Place) -> "Plugin[T]":
        """An object that the caller built, which cannot be sent to a worker."""
        plugin = cls("", type(instance), Table({}, place))
        plugin.instance = instance
        return plugin

    @property
    def cls(self) -> type[T]:
        builtin = BUILTIN[self.section]
        use, place = self.entry.get("use"), self.entry.at("use")
        if not isinstance(use, str):
            raise place.error("an entry needs `use:` with a built-in name, ./file.py:Class or package.module:Class")
        use = known_as(use, builtin)
        if ":" not in use and use not in builtin:
            hint = f"name its class, as in {use}:MyClass" if use.endswith(".py") else None
            raise place.error(hint or unknown("plugin", use, builtin))
        cls = load_object(builtin.get(use, use), place)
        if not (isinstance(cls, type) and issubclass(cls, self.base)):
            raise place.error(f"{use} must be a subclass of {self.base.__module__}.{self.base.__name__}")
        return cls

    @cached_property
    def instance(self) -> T:
        if not self.stages:
            assert self.modules.keys() == self.parts.keys(), "ask a ModelLoader for this defense"
            with seeded(CPU, "plugin"):  # a module that it makes must be the same in every process
                return fill(self.cls, self.entry.without("use"), set(self.also_known), self.modules)
        suite: Any = fill(self.cls, self.entry.without("use", "stages"), set(self.also_known))
        chains = {name: tuple(step.instance for step in chain) for name, chain in self.stages.items()}
        return cast(T, replace(suite, stages=chains))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "instance"} | {"modules": {}}
