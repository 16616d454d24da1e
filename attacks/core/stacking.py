"""Several draws of a random model in one pass, as copies of the images. It saves most on few images."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from bench.attacks.core.ball import unit

STACKED_DRAWS = "stacked-draws"  # its name among the speed-ups
CHECKED_COPIES = 8  # at most
_CHECKED_PASSES = 8
_MOST_SHARED = 0.025  # of a draw's own variance; the mean of 20 stacked draws then varies at most 1.5 times as much
_LEAST_VARIANCE = 1e-3  # of a unit gradient; less may be rounding, and says nothing of how the model draws


def stacked(tensor: Tensor, copies: int) -> Tensor:
    return tensor if copies == 1 else torch.cat([tensor] * copies)


def stack_sizes(draws: int, room: int) -> list[int]:
    """How many draws each pass takes: as evenly as can be, so that few batch sizes occur."""
    passes = math.ceil(draws / room)
    return [len(range(number, draws, passes)) for number in range(passes)]


def draws_are_independent(gradients_of_copies: Callable[[], Tensor]) -> bool:
    """Whether copies in one pass differ as much as those in separate passes, by an analysis of variance.

    Much code draws once for the whole batch, as for a random crop, and its copies would all meet that one draw.
    """
    gradients = torch.stack([unit(gradients_of_copies(), "l2").flatten(1) for _ in range(_CHECKED_PASSES)])
    own = gradients.var(1).mean(0).sum()
    shared = gradients.mean(1).var(0).sum() - own / gradients.shape[1]
    return bool(shared < _MOST_SHARED * own and own > _LEAST_VARIANCE)
