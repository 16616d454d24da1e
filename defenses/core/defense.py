"""The contract that every defense fulfils."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function

from bench.defenses.core.certificate import Certificate
from bench.defenses.core.keys import Key, KeySpace

if TYPE_CHECKING:
    from bench.defenses.core.model import Classifier, Model
    from bench.defenses.core.network import Network

Shape = tuple[int, int, int]  # channels, height, width


@dataclass(frozen=True)
class Defense:
    """A way to train and run a classifier. Fields are registry parameters. It holds no secret, and any weights that it
    holds are frozen.

    An image goes through `release`, `transform` and `logits`. Images are float32 NCHW in [0, 1] and must not be
    changed in place. Draw any randomness from `rng`, which lives on the images' device.
    """

    # Of a shipped defense. Raising it discards the stored weights and results; a user's code is known by its source.
    results_version: ClassVar[int] = 1
    # A promise that `loss` launches the same kernels for every batch and never reads a value back, so that a GPU may
    # replay it from a CUDA graph. It is not inherited.
    replayable: ClassVar[bool] = False
    # Whether it is added to a network that was trained without it.
    test_time: ClassVar[bool] = False

    def validate(self, shape: Shape) -> None:
        """Raise ValueError, naming the fix, if images of this shape cannot be defended."""

    def key_space(self, shape: Shape) -> KeySpace:
        """The named parts of the key. Empty for a defense without one."""
        return {}

    def adapt(self, network: Network, shape: Shape) -> Network:
        """Change the architecture of a new network, before it is trained or loaded."""
        return network

    def sized_for(self, network: Network, shape: Shape) -> Defense:
        """This defense as it runs in an adapted network. Override it if the size of the key depends on the network."""
        return self

    def keyed_form(self) -> Defense:
        """The defense through which a key is put to the test. It differs for a watermark, whose model needs no key."""
        return self

    def release(self, x: Tensor, key: Key, rng: torch.Generator) -> Tensor:
        """What the image's owner does before sending it. The `channel` threat perturbs the result."""
        return x

    def transform(self, x: Tensor, key: Key, rng: torch.Generator) -> Tensor:
        """What the model's owner does to an image before the network sees it."""
        return x

    def logits(self, network: Network, x: Tensor, key: Key, rng: torch.Generator) -> Tensor:
        """Run the network on transformed images. To refuse some of them, return `reject(logits, score, ...)`."""
        return network(x)

    def loss(self, classifier: Classifier, x: Tensor, y: Tensor, rng: torch.Generator) -> Tensor:
        """The training loss of a batch of augmented source images."""
        return functional.cross_entropy(classifier.network(x) if self.test_time else classifier(x, rng), y)

    def deploy(self, classifier: Classifier) -> Classifier:
        """Put the key into a copy of the trained weights. That copy is what a thief gets, and it is never stored."""
        return classifier

    def members(self) -> tuple[Defense, ...]:
        """The defenses that get a network and a key each. The first is the front member, whose scores are public."""
        return (self,)

    def pool(self, logits: Tensor, rng: torch.Generator) -> Tensor:
        """Merge or draw from the members' logits before anyone sees them. Both are (answers, images, classes)."""
        return logits

    def vote(self, logits: Tensor) -> Tensor:
        """The final labels, from logits of shape (members, images, classes). A label of -1 abstains."""
        return logits[0].argmax(1)

    def certify(self, model: Model, x: Tensor, rng: torch.Generator) -> Certificate | None:
        """For source images, the radii within which the deployed model provably gives no other class."""
        return None


def straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    """`value`, with the gradient of `surrogate` (BPDA; Athalye, Carlini and Wagner 2018)."""
    if has_torch_function((value, surrogate)) or surrogate.requires_grad:
        return _with_gradient_of(value, surrogate)
    return value


def _with_gradient_of(value: Tensor, surrogate: Tensor) -> Tensor:
    """A mode that ignores `detach` must meet this as one operation, which yields a new tensor."""
    if has_torch_function((value, surrogate)):
        return handle_torch_function(_with_gradient_of, (value, surrogate), value, surrogate)
    return value.detach() + (surrogate - surrogate.detach()) if surrogate.requires_grad else value.clone()
