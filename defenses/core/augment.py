"""Training augmentation, on whole batches on their device."""

import math
import random
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


def crop_and_flip(x: Tensor, padding: int, flip: bool, rng: torch.Generator) -> Tensor:
    """Pad with zeros, crop back at a random offset, and mirror half the images."""
    count, _, height, width = x.shape
    if padding:
        top, left = torch.randint(2 * padding + 1, (2, count), generator=rng, device=x.device)
        windows = functional.pad(x, (padding,) * 4).unfold(2, height, 1).unfold(3, width, 1)
        x = windows[torch.arange(count, device=x.device), :, top, left]
    if flip:
        mirrored = torch.rand(count, 1, 1, 1, generator=rng, device=x.device) < 0.5
        x = torch.where(mirrored, x.flip(3), x)
    return x


def distort(x: Tensor, rng: torch.Generator) -> Tensor:
    """The default augmentation of fastai 1: warp, rotation, zoom, brightness and contrast, each on 3 images in 4."""
    count, _, height, width = x.shape

    def draw(low: float, high: float, size: int = 1) -> Tensor:
        """Uniform values for the chosen images, and zeros for the others."""
        values = torch.empty(count, size, device=x.device).uniform_(low, high, generator=rng)
        return values * (torch.rand(count, 1, generator=rng, device=x.device) < 0.75)

    # Where each output pixel is read, from -1 to 1 across the image. The last transform applied comes first.
    identity = torch.eye(2, 3, device=x.device)[None]
    points = functional.affine_grid(identity, [1, 1, height, width], align_corners=False).view(1, -1, 2)
    span = 1 / (1 + draw(0, 0.1)[:, None])
    centre = torch.empty(count, 1, 2, device=x.device).uniform_(-1, 1, generator=rng) * (1 - span)
    across, down = (points * span + centre).unbind(2)
    angle, aspect = draw(-10, 10).deg2rad(), height / width
    cos, sin = angle.cos(), angle.sin()
    points = torch.stack([across * cos - down * sin * aspect, across * sin / aspect + down * cos], 2)
    grid = _warp(points, draw(-0.2, 0.2, 4)).view(count, height, width, 2)
    x = functional.grid_sample(x, grid, padding_mode="reflection", align_corners=False)

    brightness = (0.5 + draw(-0.1, 0.1)).logit().view(-1, 1, 1, 1)
    contrast = draw(math.log(0.8), -math.log(0.8)).exp().view(-1, 1, 1, 1)
    return x.logit_(1e-7).add_(brightness).mul_(contrast).sigmoid_()


def _warp(points: Tensor, stretch: Tensor) -> Tensor:
    """The perspective map that lengthens the top, bottom, left and right side of the square by these shares."""
    corner = torch.arange(4, device=points.device)
    column, row = corner % 2, corner // 2
    x, y = ((2.0 * side - 1).expand_as(stretch) for side in (column, row))
    u, v = x * (1 + stretch[:, row]), y * (1 + stretch[:, 2 + column])
    one, zero = torch.ones_like(x), torch.zeros_like(x)
    for_u = torch.stack([x, y, one, zero, zero, zero, -u * x, -u * y], 2)
    for_v = torch.stack([zero, zero, zero, x, y, one, -v * x, -v * y], 2)
    # `solve` would wait for the device to report errors, and these equations always have a solution.
    entries, _ = torch.linalg.solve_ex(torch.cat([for_u, for_v], 1), torch.cat([u, v], 1)[..., None])
    matrix = functional.pad(entries[..., 0], (0, 1), value=1.0).view(-1, 3, 3)
    mapped = functional.pad(points, (0, 1), value=1.0) @ matrix.mT
    return mapped[..., :2] / mapped[..., 2:]


@dataclass(frozen=True)
class ResizedCrop:
    """A random 8% to 100% of an image, at an aspect of 3:4 to 4:3, resized to a square (Szegedy et al. 2015)."""

    size: int
    resize: int | None = None  # the shorter side to which a larger image is shrunk first

    def shrunk(self, width: int, height: int) -> tuple[int, int]:
        scale = min(self.resize / min(width, height), 1) if self.resize else 1
        return round(width * scale), round(height * scale)

    def box(self, width: int, height: int, draws: random.Random) -> tuple[int, int, int, int]:
        """Left, top, right and bottom. As in torchvision, ten boxes that do not fit end in a central one."""
        for _ in range(10):
            area = width * height * draws.uniform(0.08, 1)
            aspect = (4 / 3) ** draws.uniform(-1, 1)
            wide, high = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if 0 < wide <= width and 0 < high <= height:
                left, top = draws.randint(0, width - wide), draws.randint(0, height - high)
                return left, top, left + wide, top + high
        wide, high = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
        left, top = (width - wide) // 2, (height - high) // 2
        return left, top, left + wide, top + high

    def __call__(self, x: Tensor, draws: random.Random) -> Tensor:
        width, height = self.shrunk(x.shape[3], x.shape[2])
        if (height, width) != x.shape[2:]:
            x = functional.interpolate(x, (height, width), mode="bilinear", antialias=True)
        boxes = (self.box(width, height, draws) for _ in range(len(x)))
        maps = [
            [
                [(right - left) / width, 0, (left + right) / width - 1],
                [0, (bottom - top) / height, (top + bottom) / height - 1],
            ]
            for left, top, right, bottom in boxes
        ]
        grid = functional.affine_grid(x.new_tensor(maps), [len(x), 1, self.size, self.size], align_corners=False)
        return functional.grid_sample(x, grid, padding_mode="border", align_corners=False).clamp_(0, 1)
