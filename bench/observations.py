"""What probing and attacks observe, for the audit. They are stored, and read back without torch."""

from dataclasses import dataclass, field
from typing import Literal

Gradient = Literal["true", "approximate", "none"]
BROKEN = 0.02  # at this robust accuracy, how well the attack worked no longer matters


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a model does, found by running it."""

    keyed: bool = False
    random: bool = False
    undeclared_randomness: bool = False  # it draws from somewhere other than `rng`
    gradient: Gradient = "true"  # approximate: there is one, but finite differences disagree with it
    tracks_gradients: bool = True  # false if it leaves torch, and so refuses an input that requires a gradient
    noisy_gradient: bool = False  # two backward passes of the same forward pass differ
    probabilities: bool = False  # its outputs are probabilities where logits belong
    saturated: bool = False  # its logits lie so far apart that a softmax's gradient underflows
    masked_logits: bool = False  # its outputs are not its last layer's, or no gradient leads back from them
    dead_zones: bool = False  # many values have no gradient where they are and one nearby, as below a threshold
    diffuses_error: bool = False  # it dithers by error diffusion before its first layer
    batch_dependent: bool = False  # an image's logits depend on the other images of its batch
    inner_classifiers: int = 0  # modules that classify images on their own, and are not the whole model
    voters: int = 1  # sets of logits behind an image's output: none for nearest neighbours, many for noisy copies
    own_gradients: bool = False  # it takes gradients in its forward pass
    leaves_torch: bool = False  # its forward pass turns tensors into arrays or lists
    gradient_megabytes: int = 0  # that one image's gradient needs, rounded down
    rejects: bool = False  # it can refuse to answer, with one more logit or a vote that abstains


@dataclass(kw_only=True, slots=True)
class Notes:
    """What an attack counted while it ran. The notes of a cell's chunks add up."""

    forward_passes: int = 0  # images through the model, without a gradient
    gradient_passes: int = 0  # and with one
    gradients: int = 0  # images whose first gradient was looked at
    zero_gradients: int = 0
    non_finite_gradients: int = 0
    optimized: int = 0  # images that did not fool the attacker's own model
    unconverged: int = 0  # those of them whose loss was still rising
    fooled_by_square_alone: int = 0
    unmoved: int = 0  # images whose whole ball the defense maps to one input
    art_warnings: int = 0
    evasions: int = 0  # images attacked together with a detector
    unguided: int = 0  # those that it caught every time, and where it had no useful gradient
    # Above zero if the chain did this.
    unmasked: int = 0  # BPDA
    averaged: int = 0  # EOT
    unwrapped: int = 0
    crossed_dead_zones: int = 0
    # Of a search for the key.
    recovery_passes: int = 0  # images through the network
    recovery_checks: int = 0  # images classified behind the recovered key
    recovery_hits: int = 0
    key_entries: int = 0
    key_entries_right: int = 0
    near_keys: int = 0  # keys tried that differ from the true one in one place
    speedups: list[str] = field(default_factory=list)  # the names of those used

    def __add__(self, other: "Notes") -> "Notes":
        total = Notes(**{name: getattr(self, name) + getattr(other, name) for name in self.__dataclass_fields__})
        total.speedups = sorted({*total.speedups})
        return total
