"""The stages that `auto` can call on, cheapest first. Each says when it applies, and on how many images it starts."""

import inspect
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from bench.attacks.art import ART
from bench.attacks.core.steps import Chain, Perturb, Prepare, Stage, needs
from bench.attacks.core.threat import Threat
from bench.attacks.core.view import Setting
from bench.attacks.gradient.aggmo import AggMo
from bench.attacks.gradient.apgd import APGD
from bench.attacks.gradient.ead import EAD
from bench.attacks.gradient.evade import Evade
from bench.attacks.gradient.fab import FAB
from bench.attacks.gradient.fmn import FMN
from bench.attacks.gradient.level_pairs import LevelPairs
from bench.attacks.gradient.levels import Levels
from bench.attacks.gradient.margin_search import MarginSearch
from bench.attacks.gradient.pgd import PGD, BlurredPGD, DeadZonePGD
from bench.attacks.gradient.sigma_zero import SigmaZero
from bench.attacks.gradient.sparse import SparsePGD
from bench.attacks.gradient.steer_dither import SteerDither
from bench.attacks.keys.alignment import Align
from bench.attacks.keys.bypass import Bypass
from bench.attacks.keys.gradient import KeyGradient
from bench.attacks.keys.sampled import SampledKeys
from bench.attacks.model.bpda import BPDA
from bench.attacks.model.detector import Detector
from bench.attacks.model.eot import EOT
from bench.attacks.model.features import Features
from bench.attacks.model.inner import Inner
from bench.attacks.model.reverse import ReverseGenerator, ReversePassport
from bench.attacks.model.stand_in import StandIn
from bench.attacks.model.substitute import Substitute
from bench.attacks.model.temper import Temper
from bench.attacks.model.unwrap import Unwrap
from bench.attacks.query.noise import UniformNoise
from bench.attacks.query.random_search import RandomSearch
from bench.attacks.query.square import Square
from bench.defenses.core.defense import Defense
from bench.observations import BROKEN, Traits

_MINIMUM_NORM_STEPS = 5  # times `steps`: these attacks have a radius to find as well
_SUBSTITUTE_IMAGES = 50_000
_STAND_IN_STEPS = 15  # times `steps`
_KEY_NOT_FOUND = 0.06  # the share of the images that survive
_SAMPLE = 0.1
_MOST_INNER = 8  # classifiers to attack one by one


class Limits(NamedTuple):
    steps: int = 100  # of one gradient run
    classes: int = 9  # wrong classes to aim for
    draws: int = 20  # per gradient of a random model
    queries: int = 5000  # of one search
    recovery_steps: int = 4000
    recovery_images: int = 5000
    substitute_epochs: int = 10


def offered_stages(limits: Limits, own: Mapping[str, Chain], setting: Setting, threat: Threat) -> Iterator[Stage]:
    """A user's stage that follows gradients gets the same preparations as ours. Any other runs as it is."""
    following = {name: each for name, each in own.items() if len(each) == 1 and "weights" in needs(each)}
    yield Stage("noise", (UniformNoise(),))
    if _is_unlocked(setting, threat):
        yield from _with_key((), limits, following, setting, threat)
    else:
        yield from _without_key(limits, following, setting, threat)
    yield from (Stage(name, chain) for name, chain in own.items() if name not in following)
    yield from _without_gradients(limits, setting, threat)


def _is_unlocked(setting: Setting, threat: Threat) -> bool:
    grants = threat.grants(setting.traits.keyed)
    return "weights" in grants and ("key" in grants or setting.runs_without_key)


def _is_defended(setting: Setting) -> bool:
    """Whether the defense overrides any method, so that a substitute trained with it differs from a plain one."""
    methods = (name for name, value in vars(Defense).items() if inspect.isfunction(value) and name[0] != "_")
    return any(getattr(type(setting.defense), name) is not getattr(Defense, name) for name in methods)


def _unmasking(limits: Limits, setting: Setting) -> Chain:
    """BPDA is always tried, since a true gradient can be useless too. Without a better one it does nothing."""
    traits = setting.traits
    temper = (Temper(),) if traits.probabilities or traits.saturated else ()
    draws = math.ceil(limits.draws / max(traits.voters, 1))  # each noisy copy in a vote is a draw
    average = (EOT(draws=draws),) if traits.random or traits.noisy_gradient else ()
    return (*temper, BPDA(), *average)


def _is_ordinary(traits: Traits) -> bool:
    """Whether nothing that probing found gives a reason to doubt the gradient."""
    doubts = (traits.random, traits.masked_logits, traits.dead_zones, traits.own_gradients, traits.leaves_torch)
    return traits.gradient == "true" and not any(doubts)


def _with_key(
    recovery: Chain, limits: Limits, own: Mapping[str, Chain], setting: Setting, threat: Threat
) -> Iterator[Stage]:
    """The gradient stages, on each way of seeing the model. A way that is likely of no use is tried on a sample."""
    traits, unmask = setting.traits, _unmasking(limits, setting)

    def stages(prefix: str = "", *way: Prepare, on_sample: bool = False) -> Iterator[Stage]:
        ours = _gradient_stages(limits, setting, threat, is_deployed=not (recovery or way))
        for stage in [*ours, *(Stage(name, chain) for name, chain in own.items())]:
            stage = stage.behind((*recovery, *way, *unmask), prefix)
            yield replace(stage, share=stage.share * _SAMPLE) if on_sample else stage

    # Behind a key, the network alone is of no use.
    inner = () if recovery else _inner_stages(limits, setting, threat)
    reads_inside = traits.masked_logits and traits.gradient == "none"
    if not _is_ordinary(traits):
        yield from inner
    if traits.own_gradients:
        averaged = (*recovery, Unwrap(passes="all"), *unmask, _transferring(limits, threat))
        yield Stage("iterates", averaged, share=0.25, exhaustive=True)
    yield Stage("detector+evade", (*recovery, Detector(), *unmask, _evading(limits, traits)), applies=traits.rejects)
    if not reads_inside:
        yield from stages()
    if traits.leaves_torch or reads_inside:  # surrogate gradients also end at a buffer that is filled through its views
        yield from stages("stand-in", StandIn(steps=_STAND_IN_STEPS * limits.steps), on_sample=True)
    if traits.masked_logits and traits.voters:
        yield from stages("unwrap", Unwrap())
    if traits.masked_logits and traits.gradient != "true" and traits.voters <= 1:
        yield from stages("features", Features(), on_sample=traits.voters == 1)
    if reads_inside:  # as well, since what follows the logits may change labels too
        yield from stages(on_sample=True)
    if _is_ordinary(traits):  # a true gradient can mislead too
        yield from (replace(stage, share=_SAMPLE, spread=True) for stage in inner)


def _inner_stages(limits: Limits, setting: Setting, threat: Threat) -> Iterator[Stage]:
    """On all inner classifiers at once and then, since only one of them may decide, on each."""
    traits, count = setting.traits, setting.traits.inner_classifiers
    unmask = (Temper(), BPDA(), EOT(draws=limits.draws))  # each does nothing unless the inner classifier needs it
    pgd, margin = _transferring(limits, threat), MarginSearch(steps=_part(limits.steps, 3), classes=limits.classes)
    # Where network and purifier are one module, its first pass is the network's alone.
    way = Inner() if count else Unwrap(passes="first")
    for name, attack in (("pgd", pgd), ("margin", margin)):
        yield Stage(f"inner+{name}", (way, *unmask, attack), exhaustive=True, applies=count > 0 or traits.own_gradients)
    for number in range(1, min(count, _MOST_INNER) + 1):
        chain = (Inner(number=number), *unmask, pgd)
        yield Stage(f"inner-{number}+pgd", chain, share=_SAMPLE, exhaustive=True, applies=count > 1)


def _gradient_stages(limits: Limits, setting: Setting, threat: Threat, is_deployed: bool) -> Iterator[Stage]:
    traits, steps = setting.traits, limits.steps
    fixed, masked = not traits.random, traits.gradient != "true"

    def nearest(share: float) -> float:
        """Masked logits do not tell which images are near the boundary."""
        return 1.0 if traits.masked_logits else share

    def search(part: int, **options: Any) -> Chain:
        return (MarginSearch(steps=_part(steps, part), classes=limits.classes, **options),)

    # In Linf a wider ball helps on most models, but misleads on those that were trained to a threshold at eps.
    in_l2 = threat.norm == "l2"
    long_search = search(1, restarts=1, widening=2 if in_l2 else 1, smoothing=True, step_size=1, fine=True)
    restarts = search(3, restarts=12, widening=3, smoothing=in_l2)
    yield Stage("margin-short", search(10), applies=fixed)
    yield Stage("evade", (_evading(limits, traits),), share=0.25, applies=traits.rejects)
    yield Stage("levels", (Levels(steps=steps),), applies=masked)
    yield Stage("steer-dither", (SteerDither(steps=_part(steps, 5)),), share=nearest(0.25))
    # A step that shrinks stalls on a stepped loss, and a fixed one does not.
    yield Stage("pgd-margin", (PGD(steps=steps, loss="margin"),), applies=fixed and masked)
    yield Stage("blurred-pgd", (BlurredPGD(steps=steps, loss="margin"),), applies=fixed and masked)
    yield Stage("dead-zone-pgd", (DeadZonePGD(steps=steps, loss="margin"),), applies=traits.dead_zones)
    yield Stage("margin-medium", search(3, restarts=1, widening=2, smoothing=True), share=nearest(0.25), applies=fixed)
    # FAB stops just past the boundary that it sees, so that must be the deployed model's own.
    fab, exact = FAB(steps=steps, classes=limits.classes, stop_inside=True), is_deployed and fixed and not masked
    short_fab = replace(fab, steps=_part(steps, 3), classes=min(limits.classes, 3))
    yield Stage("fab-short", (short_fab,), share=0.08, spread=True, applies=exact)
    yield Stage("fab-t", (fab,), share=0.1, only_after_gain=True, applies=exact)
    yield Stage("margin-restarts", restarts, share=0.03, within=0.15, repeats=2, applies=fixed)
    yield Stage("margin-long", long_search, share=nearest(0.06), repeats=3, applies=fixed)
    yield Stage("apgd-ce", (APGD(steps=steps),), share=nearest(0.06), applies=fixed)

    # With draws to average, a run per class costs more than it finds.
    yield Stage("aggmo-short", (AggMo(steps=_part(steps, 5)),), applies=traits.random)
    yield Stage("aggmo", (AggMo(steps=steps),), share=nearest(0.25), applies=traits.random)
    yield Stage("apgd-margin", (APGD(steps=steps, loss="margin"),), share=nearest(0.25), applies=traits.random)

    yield Stage("sparse-pgd", (SparsePGD(steps=steps),))
    # The smallest success on a random model is its luckiest draw, so there these are only tried on a sample.
    long, share = _MINIMUM_NORM_STEPS * steps, 1.0 if fixed else 0.05
    sparse = threat.norm in ("l1", "l0")
    yield Stage("fmn", (FMN(steps=long),), share=share if threat.norm == "l1" else share / 4, applies=sparse)
    yield Stage("sigma-zero", (SigmaZero(steps=long),), share=share)
    yield Stage("ead", (EAD(steps=steps),), share=0.05)


def _without_key(limits: Limits, own: Mapping[str, Chain], setting: Setting, threat: Threat) -> Iterator[Stage]:
    effort = {"steps": limits.recovery_steps, "images": limits.recovery_images}
    then, key_gradient = (*_unmasking(limits, setting), _transferring(limits, threat)), KeyGradient(**effort)
    yield Stage("guessed-key", then)
    yield Stage("align", (align := Align(), *then))
    yield from (stage.behind((), "align") for stage in _with_key((align,), limits, own, setting, threat))
    sampling = (key_gradient, *_unmasking(limits, setting), SampledKeys())
    # Without BPDA, which would follow the slopes of a table that is only a guess.
    pairs = (*(step for step in sampling if not isinstance(step, BPDA)), LevelPairs(steps=limits.steps))
    recovered = [
        Stage("key-gradient", (key_gradient, *then)),
        Stage("sampled-keys", (*sampling, _averaging(limits, threat)), repeats=3),
        Stage("level-pairs", pairs, repeats=24, patience=8, applies=setting.traits.gradient != "true"),
        # If that key is the true one, all that works with the key works now.
        *(stage.behind((), "key-gradient") for stage in _with_key((key_gradient,), limits, own, setting, threat)),
    ]
    yield from (replace(stage, if_left=BROKEN) if setting.ancestor else stage for stage in recovered)
    yield Stage("bypass", (Bypass(**effort), *then), if_left=_KEY_NOT_FOUND)
    effort["steps"] = min(limits.recovery_steps, ReversePassport.steps)
    yield Stage("reverse-passport", (ReversePassport(**effort), *then))
    yield Stage("reverse-generator", (ReverseGenerator(**effort), *then))


def _without_gradients(limits: Limits, setting: Setting, threat: Threat) -> Iterator[Stage]:
    """Beside the model's own gradients these are a check on them. Otherwise they are the attack."""
    traits, grants = setting.traits, threat.grants(setting.traits.keyed)
    unlocked, searches_scores = _is_unlocked(setting, threat), "scores" in grants and threat.norm in ("linf", "l2")
    # A search of a tenth of the length shows whether queries get further than gradients did.
    brief, full = (
        Square(queries=count) if searches_scores else RandomSearch(queries=_part(count, 10))
        for count in (_part(limits.queries, 10), limits.queries)
    )
    name = "square" if searches_scores else "random-search"
    is_check = unlocked and threat.budget(traits.keyed) is None
    substitute = Substitute(epochs=limits.substitute_epochs, images=_SUBSTITUTE_IMAGES)
    attack, unwrap = _transferring(limits, threat), (Unwrap(),) if traits.masked_logits else ()
    search = Stage(name, (full,), share=0.25, only_after_gain=True) if is_check else Stage(name, (full,))

    yield Stage(f"{name}-short", (brief,), share=0.12, spread=True, applies=is_check)
    # One image that queries fool proves that gradients mislead, and it may be any of the others too.
    yield replace(search, applies=is_check, repeats=2, exhaustive=True)
    transfer = (replace(substitute, defended=False), attack)
    # With the weights, training a substitute is not worth it once the model is broken.
    if_left = BROKEN if unlocked else _KEY_NOT_FOUND if "weights" in grants else 0.0
    yield Stage("transfer", transfer, only_after_gain=is_check and _is_ordinary(traits), if_left=if_left)
    # Behind a key that is not found, this carries over better than an attack on the stolen weights.
    defended = (substitute, *unwrap, *_unmasking(limits, setting), attack)
    yield Stage("defended-transfer", defended, applies=not unlocked and _is_defended(setting), if_left=if_left)
    yield replace(search, applies=not is_check)
    # Scores that were tampered with lead a search astray, and labels cannot.
    labels_help = "scores" not in grants or (traits.masked_logits and "key" not in grants)
    yield Stage("hopskipjump", (ART(attack="HopSkipJump"),), share=0.1, applies=labels_help)


def _evading(limits: Limits, traits: Traits) -> Perturb:
    if traits.random:  # with draws to average, a run per class costs more than it finds
        return Evade(steps=_part(limits.steps, 5), classes=1)
    return Evade(steps=limits.steps, classes=limits.classes)


def _averaging(limits: Limits, threat: Threat) -> Perturb:
    """For a model that is another at each step. It follows the sum of all gradients so far."""
    return SparsePGD(steps=limits.steps) if threat.norm in ("l1", "l0") else AggMo(steps=limits.steps, decays=(1.0,))


def _transferring(limits: Limits, threat: Threat) -> Perturb:
    """For a model that only resembles the deployed one. These go on to the ball's edge, which carries over best."""
    return (SparsePGD if threat.norm in ("l1", "l0") else PGD)(steps=_part(limits.steps, 2))


def _part(count: int, divisor: int) -> int:
    return max(count // divisor, 1)
