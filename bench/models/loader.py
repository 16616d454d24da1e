"""A process's access to data sets and models."""

import copy
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any
from weakref import WeakKeyDictionary

import torch

from bench.attacks.core import traits
from bench.attacks.core.view import Setting
from bench.config.fields import blame
from bench.config.models import PRETRAINED, ModelSpec, NetworkSpec, Origin, PartSpec
from bench.datasets.base import Dataset, Order, Source
from bench.defenses.core.defense import Defense
from bench.defenses.core.keys import derive
from bench.defenses.core.memory import is_out_of_memory, keep_freed_memory
from bench.defenses.core.model import Model, member_secret
from bench.defenses.core.modules import held
from bench.defenses.core.network import Network
from bench.defenses.core.parts import CPU, frozen_on
from bench.defenses.core.recipe import Recipe
from bench.defenses.core.seeding import seed_for, seeded
from bench.defenses.standard import Standard
from bench.errors import InputError
from bench.files import weights_digest
from bench.ids.content import digest
from bench.ids.plugins import PluginIds
from bench.models.ancestors import ancestor_of
from bench.models.checkpoints import Checkpoint
from bench.models.inputs import Inputs, measured_inputs, source_inputs
from bench.models.key_file import fingerprint, public_secret, read_key_file
from bench.models.networks import build_network, build_part, check_fit, network_identity, source_for
from bench.models.substitutes import built_in_network, default_recipe, fits, has_gradient
from bench.observations import Traits
from bench.workspace import Workspace


def secret_of(spec: ModelSpec) -> bytes:
    return read_key_file(spec.origin.key_file) if spec.origin.key_file else public_secret(spec.seed)


@dataclass
class ModelLoader:
    workspace: Workspace
    device: torch.device
    keep_stale: bool = False
    _datasets: dict[tuple[Source, Order | None], Dataset] = field(default_factory=dict, init=False)
    _given: dict[object, list[Network]] = field(default_factory=dict, init=False)  # of the latest model alone
    _parts: WeakKeyDictionary[ModelSpec, str] = field(default_factory=WeakKeyDictionary, init=False)

    def __post_init__(self) -> None:
        self.ids = PluginIds(self.workspace.opened)
        keep_freed_memory()  # every process that runs models has a loader

    def dataset(self, spec: ModelSpec) -> Dataset:
        source = source_for(spec)
        if (source, None) not in self._datasets:
            self._datasets[source, None] = source.load(self.workspace.data)
        order = source.order
        if (source, order) not in self._datasets:
            self._datasets[source, order] = self._datasets[source, None].in_order(order)
        return self._datasets[source, order]

    def defense(self, spec: ModelSpec) -> Defense:
        """With the modules that its entry names. A model runs a copy of them."""

        def build(part: Any) -> Any:
            if isinstance(part, dict):
                return {name: build(each) for name, each in part.items()}
            return tuple(map(build, part)) if isinstance(part, tuple) else part and build_part(part, self.dataset(spec))

        plugin = spec.defense
        plugin.modules = plugin.modules or build(plugin.parts)
        return plugin.instance

    def parts(self, spec: ModelSpec) -> str:
        """A digest of the defense's frozen parts before it first runs, which may load more. Empty if it has none."""
        if spec not in self._parts:
            defenses = [self.defense(spec), *_members(self.defense(spec))]
            adapting = (type(each) for each in defenses if type(each).adapt is not Defense.adapt)
            may_add_parts = any(self.ids.users_code(each.__module__, True) for each in adapting)
            added = [network.parts for network in self.check_networks(spec)] if may_add_parts else []
            self._parts[spec] = self.ids.parts([defenses, added])
            self.ids.files |= {path for part in held(spec.defense.parts, PartSpec) for path in part.origin.files}
        return self._parts[spec]

    def is_keyed(self, spec: ModelSpec) -> bool:
        return any(member.key_space(self.dataset(spec).shape) for member in self.defense(spec).members())

    def setting(self, spec: ModelSpec, defense: Defense, observed: Traits) -> Setting:
        data = self.dataset(spec)
        ancestor = ancestor_of(spec, data.shape[0])
        return Setting(defense=defense, shape=data.shape, classes=len(data.classes), traits=observed, ancestor=ancestor)

    def validate(self, spec: ModelSpec) -> None:
        """Refuse, before any work, a defense that does not fit the data."""
        dataset, defense, entry = self.dataset(spec), self.defense(spec), spec.defense.entry
        try:
            for part in (defense, *defense.members()):
                part.validate(dataset.shape)
            for member in defense.members():
                if spec.recipe and not spec.origin.checkpoints:
                    spec.recipe.validate(member, dataset.shape)
            keyed = self.is_keyed(spec)
        except ValueError as error:
            raise blame(entry, str(error)).error(str(error)) from None
        given, members = len(spec.origin.checkpoints), len(defense.members())
        if given and given != members:
            raise entry.at("checkpoint").error(f"the defense has {members} members, so list that many checkpoints")
        if not given and dataset.train is None:
            raise entry.place.error("the data set has no training images, so the defense needs a `checkpoint`")
        try:
            secret_of(spec)
        except InputError as error:
            raise entry.at("key_file").error(str(error)) from None
        if spec.origin.key_file and not keyed:
            raise entry.at("key_file").error("this defense has no key; remove `key_file`")
        self.parts(spec)

    def check_networks(self, spec: ModelSpec) -> list[Network]:
        """Refuse a network or a user's checkpoint that does not fit. This builds them, and so takes a moment.

        The defense is run only if they do not take source images, since a crash here would end the whole run.
        """
        dataset, members = self.dataset(spec), _members(self.defense(spec))

        def checked(inputs: list[Inputs]) -> list[Network]:
            networks = self._networks(spec, inputs)
            for network in networks:
                check_fit(network, spec.network, dataset)
            return networks

        with suppress(ValueError):
            return checked([source_inputs(dataset)] * len(members))
        try:
            return checked([measured_inputs(member, dataset) for member in members])
        except InputError:
            raise
        except ValueError as error:  # from a defense that cannot adapt this network
            raise blame(spec.defense.entry, str(error)).error(str(error)) from None

    def checkpoints(self, spec: ModelSpec) -> list[Checkpoint]:
        """The trainings that the model needs: one per member, or none if it brings its weights."""
        if spec.origin.checkpoints:
            return []
        return self._checkpoints(spec, self.defense(spec), self.parts(spec), secret_of(spec), spec.seed)

    def trained_weights(self, spec: ModelSpec) -> dict[str, str | None]:
        """The digest of each checkpoint that exists, by its name."""
        return {each.path.name: weights_digest(each.path) if each.exists else None for each in self.checkpoints(spec)}

    def definition(self, spec: ModelSpec) -> list[object]:
        """All that the model depends on, other than its seed and weights that it does not take from a user's file."""
        defense = self.defense(spec)
        return [
            [self.ids.plugin(part) for part in (defense, *_members(defense))],
            network_identity(spec.network),
            self.ids.users_code(spec.network.source_module()),
            spec.origin.files,
            spec.origin.entry,
            fingerprint(secret_of(spec)) if spec.origin.key_file else None,
            self.dataset(spec).digest,
            *filter(None, [self.parts(spec), self.dataset(spec).chosen, spec.origin.ancestor]),
        ]

    def address(self, spec: ModelSpec) -> str | None:
        """The model's content address, once its weights exist."""
        weights: list[object] = [*self.trained_weights(spec).values()]
        if None in weights:
            return None
        if PRETRAINED in spec.origin.checkpoints:
            weights = [network.state_dict() for network in self.check_networks(spec)]
        key = fingerprint(secret_of(spec)) if self.is_keyed(spec) else None
        return digest(self.definition(spec), weights, key, traits.RESULTS_VERSION)  # traits are stored under it

    def model(self, spec: ModelSpec, allow_untrained: bool = False, device: torch.device | None = None) -> Model:
        dataset, defense = self.dataset(spec), self.defense(spec)
        networks = [
            checkpoint.fresh_network(False) if allow_untrained and not checkpoint.exists else checkpoint.load()
            for checkpoint in self.checkpoints(spec)
        ] or copy.deepcopy(self._networks(spec, [measured_inputs(each, dataset) for each in _members(defense)]))
        return _assembled(defense, networks, dataset, secret_of(spec), device or self.device)

    def untrained(self, spec: ModelSpec, network: NetworkSpec, defense: Defense) -> Model:
        """Another network or defense on the same data, with random weights."""
        dataset = self.dataset(spec)
        with seeded(CPU, "untrained"):
            networks = [
                build_network(network, dataset, each, measured_inputs(each, dataset), pretrained=False)
                for each in _members(defense)
            ]
        return _assembled(defense, networks, dataset, secret_of(spec), self.device)

    def substitute(self, spec: ModelSpec, defense: Defense, epochs: int | None, images: int | None) -> Model:
        """A model of the attacker's own: the owner's network and recipe if they will do, with another seed and key."""
        dataset, parts = self.dataset(spec), self.parts(spec)
        available = len(dataset.train or ())
        images = images if images and images < available else None

        def trained(network: NetworkSpec, recipe: Recipe, defense: Defense) -> Model:
            recipe = replace(recipe, epochs=min(epochs or recipe.epochs, recipe.epochs))
            own = replace(spec, network=network, recipe=recipe, origin=Origin())
            secret, seed = derive(public_secret(spec.seed), "attacker"), seed_for("attacker", spec.seed)
            checkpoints = self._checkpoints(own, defense, "" if defense == Standard() else parts, secret, seed, images)
            for checkpoint in checkpoints:
                list(checkpoint.train(self.device))
            return _assembled(defense, [checkpoint.load() for checkpoint in checkpoints], dataset, secret, self.device)

        if spec.recipe and self._can_be_substitute(spec, defense):
            try:
                return trained(spec.network, spec.recipe, defense)
            except Exception as error:  # a module that came with its weights may have been written for inference alone
                is_untried = spec.network.is_custom and spec.origin.checkpoints
                if not is_untried or isinstance(error, OSError) or is_out_of_memory(error):
                    raise
        network, recipe = built_in_network(spec, dataset), default_recipe(spec, images or available)
        return trained(network, recipe, defense if fits(defense, network, dataset) else Standard())

    def _can_be_substitute(self, spec: ModelSpec, defense: Defense) -> bool:
        """Whether the owner's network has a gradient, and surely takes the images that this defense gives it."""
        if spec.network.is_built_in:
            return True
        network = self.model(spec).members[0].network
        return not (network.input_shape and defense == Standard()) and has_gradient(network, self.dataset(spec))

    def _checkpoints(
        self, spec: ModelSpec, defense: Defense, parts: str, secret: bytes, seed: int, images: int | None = None
    ) -> list[Checkpoint]:
        assert spec.recipe is not None
        network_code, checkpoints = self.ids.users_code(spec.network.source_module()), []
        for index, member in enumerate(_members(defense)):
            trained, its_parts = (Standard(), "") if _trains_as_standard(member) else (member, parts)
            defense_code = self.ids.users_code(type(trained).__module__, True)
            checkpoint = Checkpoint(
                folder=self.workspace.checkpoints,
                dataset=self.dataset(spec),
                network=spec.network,
                recipe=spec.recipe,
                defense=trained,
                secret=member_secret(secret, index),
                seed=seed_for("member", seed, index) if index else seed,
                users_code=(defense_code, network_code, *filter(None, [its_parts])),
                images=images,
                keep_stale=self.keep_stale,
            )
            checkpoints.append(checkpoint)
        return checkpoints

    def _networks(self, spec: ModelSpec, inputs: list[Inputs]) -> list[Network]:
        """With the user's weights. If there are none, untrained ones: the first, and any that a member adapts."""
        if (key := (spec, *inputs)) not in self._given:
            dataset, origin = self.dataset(spec), spec.origin
            triples = zip_longest(_members(self.defense(spec)), inputs, origin.checkpoints)
            with seeded(CPU, "given weights"):
                networks = [
                    build_network(spec.network, dataset, member, each, file, origin.entry, pretrained=False)
                    for index, (member, each, file) in enumerate(triples)
                    if file or not index or type(member).adapt is not Defense.adapt
                ]
            self._given = {key: networks}
        return self._given[key]


def _members(defense: Defense) -> tuple[Defense, ...]:
    with seeded(CPU, "members"):  # as in `_assembled`, since a member may make a module with random weights
        return defense.members()


def _trains_as_standard(defense: Defense) -> bool:
    """If so, it shares the checkpoint of the undefended network."""
    kind = type(defense)
    return defense.test_time and kind.loss is Defense.loss and kind.adapt is Defense.adapt


def _assembled(defense: Defense, networks: list[Network], data: Dataset, secret: bytes, device: torch.device) -> Model:
    with seeded(CPU, "members"):
        model = Model.build(defense, [network.to(device) for network in networks], data.shape, secret)
    whole, *defenses = frozen_on(device, [model.defense, *(member.defense for member in model.members)])
    members = (replace(member, defense=each) for member, each in zip(model.members, defenses, strict=True))
    return Model(whole, tuple(members))
