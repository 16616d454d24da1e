"""Random parameters, shaped to broadcast over a batch of images."""

from collections.abc import Callable

import torch
from torch import Tensor

Transform = Callable[[Tensor, torch.Generator], Tensor]

PAPER_SIDE = 256  # the paper gives its lengths in pixels of images this large


def uniform(x: Tensor, rng: torch.Generator, low: float = 0, high: float = 1, channels: int = 1) -> Tensor:
    return x.new_empty(len(x), channels, 1, 1).uniform_(low, high, generator=rng)


def integers(x: Tensor, rng: torch.Generator, low: int, high: int, channels: int = 1) -> Tensor:
    """Both ends are included."""
    return torch.randint(low, high + 1, (len(x), channels, 1, 1), generator=rng, device=x.device)


def coin(x: Tensor, rng: torch.Generator) -> Tensor:
    return uniform(x, rng) < 0.5


def maybe_shared(values: Tensor, rng: torch.Generator) -> Tensor:
    """On a coin toss for each image, give all its channels the first one's value."""
    return torch.where(coin(values.float(), rng), values[:, :1], values) if values.shape[1] > 1 else values


def positions(x: Tensor) -> tuple[Tensor, Tensor]:
    """The row numbers as a column, and the column numbers as a row."""
    rows, columns = (torch.arange(side, dtype=x.dtype, device=x.device) for side in x.shape[2:])
    return rows[:, None], columns
