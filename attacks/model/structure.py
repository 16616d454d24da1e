"""Finding out how a transform is built, by running it."""

import torch
from torch import Tensor

from bench.attacks.core.rewired import Transform
from bench.attacks.core.view import View
from bench.defenses.core.blocks import to_blocks
from bench.defenses.core.defense import Shape
from bench.defenses.core.gradients import allowing_backward
from bench.defenses.core.keys import Key
from bench.defenses.core.recomputation import recomputing
from bench.defenses.core.seeding import seeded

LONGEST_BLOCK = 4096  # values; a dense map over more would not fit in memory or be learnt from few images
ALIKE = 0.8  # as a correlation


def correlation(one: Tensor, other: Tensor, axes: tuple[int, ...] | None = None) -> float:
    """After taking away the means along these axes, or the overall ones."""
    one, other = (each.float() - each.float().mean(axes, keepdim=True) for each in (one, other))
    return float(torch.cosine_similarity(one.flatten(), other.flatten(), 0))


def run_fixed(stage: Transform, x: Tensor, key: Key, draw: int = 0) -> Tensor:
    """Always the same random draw, for each number."""
    with seeded(x.device, "structure", *([draw] if draw else [])) as rng, recomputing(x):
        return allowing_backward(lambda x: stage(x, key, rng), x.clone())


@torch.no_grad()
def block_of(stage: Transform, key: Key, shape: Shape, device: torch.device) -> tuple[int, int]:
    """The smallest tile that the stage treats alike wherever it lies. That is the whole image if there is no other."""
    with seeded(device, "block") as rng:
        x = torch.rand(2, *shape, generator=rng, device=device)
    output = run_fixed(stage, x, key)

    def period(axis: int) -> int:
        side = x.shape[axis]
        shifts = (shift for shift in range(1, side) if side % shift == 0)
        pairs = {shift: (run_fixed(stage, x.roll(shift, axis), key), output.roll(shift, axis)) for shift in shifts}
        # Most values and not all: a filter treats the border differently. Behind noise, the two are only alike.
        shares = {shift: float(((one - other).abs() < 1e-4).float().mean()) for shift, (one, other) in pairs.items()}
        equal = [shift for shift, share in shares.items() if share > max(0.7, 0.85 * max(shares.values()))]
        return min(equal or [shift for shift, pair in pairs.items() if correlation(*pair) > ALIKE], default=side)

    return (period(2), period(3)) if output.shape == x.shape else shape[1:]


@torch.no_grad()
def linear_map(stage: Transform, key: Key, view: View, rng: torch.Generator) -> Tensor | None:
    """The least-squares map from a block to its output: (rows, columns, channels, outputs)."""
    channels, height, width = view.shape
    block = block_of(stage, key, view.shape, view.device)
    length = channels * block[0] * block[1]
    if length > LONGEST_BLOCK:
        return None
    images = max(16, 3 * length * block[0] * block[1] // (height * width))
    x = torch.rand(images, *view.shape, generator=rng, device=view.device)
    output = torch.cat([allowing_backward(lambda x: stage(x, key, rng), part) for part in x.split(view.batch)])
    if output.shape != x.shape:
        return None
    before, after = (to_blocks(each, block).flatten(0, 2) for each in (x, output))
    return _least_squares(before, after).view(*block, channels, length)


@torch.no_grad()
def resampling(stage: Transform, key: Key, view: View, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """How a stage that resizes, crops or pads mixes rows, and how columns, by least squares."""

    def along(axis: int) -> Tensor:
        side = view.shape[axis - 1]
        before = torch.rand(3 * side, side, generator=rng, device=view.device)
        stripes = before[:, None, :, None] if axis == 2 else before[:, None, None, :]
        parts = stripes.expand(-1, *view.shape).split(view.batch)
        after = torch.cat([run_fixed(stage, part.contiguous(), key).mean((1, 5 - axis)) for part in parts])
        return _least_squares(before, after)

    return along(2), along(3)


def _least_squares(before: Tensor, after: Tensor) -> Tensor:
    before, after = before - before.mean(0), after - after.mean(0)
    solution: Tensor = torch.linalg.solve(before.T @ before, before.T @ after)
    return solution
