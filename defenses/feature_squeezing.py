"""Detection by feature squeezing (Xu, Evans and Qi 2018)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bench.defenses.bit_depth import check_bits, round_to_steps
from bench.defenses.core.defense import Defense, Shape
from bench.defenses.core.keys import Key
from bench.defenses.core.network import Network
from bench.defenses.core.rejection import reject


@dataclass(frozen=True)
class FeatureSqueezing(Defense):
    """Rejects an image if fewer bits, or a median filter, move the network's softmax by over `threshold` in L1."""

    test_time = True

    bits: int = 5
    window: int = 2  # the side of the median filter
    threshold: float = 1.0

    def __post_init__(self) -> None:
        check_bits(self.bits)
        if self.window < 1:
            raise ValueError("window must be at least 1")
        if not 0 < self.threshold < 2:
            raise ValueError("threshold must lie between 0 and 2, which is as far apart as two softmaxes can be")

    def validate(self, shape: Shape) -> None:
        if self.window > min(shape[1:]):
            raise ValueError(f"window {self.window} is larger than the image")

    def logits(self, network: Network, x: Tensor, key: Key, rng: torch.Generator) -> Tensor:
        logits = network(x)
        squeezed = (round_to_steps(x, 2**self.bits - 1), median_filter(x, self.window))
        moves = [(network(each).softmax(1) - logits.softmax(1)).abs().sum(1) for each in squeezed]
        return reject(logits, torch.maximum(*moves), above=self.threshold)


def median_filter(x: Tensor, side: int) -> Tensor:
    """As SciPy's, which the paper uses: edges are mirrored, and of two middle values the larger is taken."""
    for axis in (2, 3):
        size = x.shape[axis]
        before, after = x.narrow(axis, 0, side // 2), x.narrow(axis, size - (side - 1) // 2, (side - 1) // 2)
        x = torch.cat([before.flip(axis), x, after.flip(axis)], axis)
    return -(-x).unfold(2, side, 1).unfold(3, side, 1).flatten(4).median(4).values
