"""Recognising dithering by error diffusion from what it does, whoever wrote it and with whatever kernel."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from bench.attacks.core.first_input import first_input
from bench.defenses.core.model import Classifier
from bench.defenses.core.seeding import seeded

_IMAGES = 4
_NUDGE = 0.1
# As shares of a scan. The gaps leave room for a blur or a resize after the dithering.
_EARLY, _NUDGED, _LATE = 0.35, (0.45, 0.55), 0.7
_CHANGED = 0.01  # the least change of a value that counts, and the least share of the late values that must show one


@dataclass(frozen=True, eq=False)
class ErrorDiffusion:
    member: Classifier
    turns: Tensor  # for each pixel, when the scan reaches it; pixels with the same turn do not affect each other
    black: Tensor
    white: Tensor

    @classmethod
    @torch.no_grad()
    def find(cls, member: Classifier, like: Tensor) -> "ErrorDiffusion | None":
        """A change halfway through the scan alters what follows it, and nothing before it."""
        with seeded(like.device, "error diffusion") as rng:
            ends = first_input(member, torch.stack([torch.zeros_like(like[0]), torch.ones_like(like[0])]), rng)
            if ends.ndim != 4 or len(ends) != 2:
                return None
            black, white = _resized(ends, like)
            x = 0.2 + 0.6 * torch.rand(_IMAGES, *like.shape[1:], generator=rng, device=like.device)
            for turns in _scans(like):
                found, share = cls(member, turns, black, white), turns / (turns.max() + 1)
                nudged = x + _NUDGE * ((share >= _NUDGED[0]) & (share < _NUDGED[1]))
                changed = (found.dither(nudged, rng) - found.dither(x, rng)).abs() > _CHANGED
                if not changed[..., share < _EARLY].any() and changed[..., share > _LATE].float().mean() > _CHANGED:
                    return found
        return None

    def dither(self, x: Tensor, rng: torch.Generator) -> Tensor:
        """What the first layer receives, at the size and on the scale of `x`."""
        received = _resized(first_input(self.member, x.clone(), rng), x)
        return ((received - self.black) / (self.white - self.black)).nan_to_num(0, 0, 0)


def _scans(like: Tensor) -> Iterator[Tensor]:
    height, width = like.shape[2:]
    row, column = torch.arange(height, device=like.device)[:, None], torch.arange(width, device=like.device)
    yield 3 * row + column  # from left to right, with a kernel that reaches up to two columns back in the next row
    yield width * row + torch.where(row % 2 == 0, column, width - 1 - column)  # serpentine


def _resized(values: Tensor, like: Tensor) -> Tensor:
    """Channels that are not the image's, as after a conversion to grey, count as one."""
    values = values if values.shape[1] == like.shape[1] else values.mean(1, keepdim=True)
    return functional.adaptive_avg_pool2d(values, (like.shape[2], like.shape[3])).expand(-1, like.shape[1], -1, -1)
