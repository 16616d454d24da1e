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
            ends = torch.stack([torch.zeros_like(like[0]), torch.ones_like(like[0])])
            if (received := first_input(member, ends, rng)).ndim != 4 or len(received) < len(ends):
                return None
            black, white = _received(member, ends, rng)
            x = 0.2 + 0.6 * torch.rand(_IMAGES, *like.shape[1:], generator=rng, device=like.device)
            for turns in _scans(like.shape[2], like.shape[3], like.device):
                found, share = cls(member, turns, black, white), turns / (turns.max() + 1)
                nudged = x + _NUDGE * ((share >= _NUDGED[0]) & (share < _NUDGED[1]))
                changed = (found.dither(nudged, rng) - found.dither(x, rng)).abs() > _CHANGED
                if not changed[..., share < _EARLY].any() and changed[..., share > _LATE].float().mean() > _CHANGED:
                    return found
        return None

    def dither(self, x: Tensor, rng: torch.Generator) -> Tensor:
        """What the first layer receives, at the size and on the scale of `x`."""
        return ((_received(self.member, x, rng) - self.black) / (self.white - self.black)).nan_to_num(0, 0, 0)


def _scans(height: int, width: int, device: torch.device) -> Iterator[Tensor]:
    row, column = torch.arange(height, device=device)[:, None], torch.arange(width, device=device)
    for line, place, length in ((row, column, width), (column, row, height)):
        yield 3 * line + place  # one way, with a kernel that reaches up to two places back in the next line
        yield length * line + torch.where(line % 2 == 0, place, length - 1 - place)  # serpentine


def _received(member: Classifier, x: Tensor, rng: torch.Generator) -> Tensor:
    """The first layer's input, in the shape of `x`. Other channels, as after a conversion to grey, count as one."""
    values = first_input(member, x, rng)[: len(x)]
    values = values if values.shape[1] == x.shape[1] else values.mean(1, keepdim=True)
    return functional.adaptive_avg_pool2d(values, (x.shape[2], x.shape[3])).expand_as(x)
