"""Norm balls around images, inside [0, 1]."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

Norm = Literal["linf", "l2", "l1", "l0"]  # l0 counts values, so a whole colour pixel is 3
ORDERS: dict[Norm, float] = {"linf": math.inf, "l2": 2, "l1": 1, "l0": 0}
TOLERANCE = 1e-6
# Adding a perturbation to an image rounds every value; in L1 and L2 those errors add up, so aim just inside.
_INSIDE = 1 - 1e-5


def per_image(values: Tensor) -> Tensor:
    """One value per image, shaped to broadcast against NCHW."""
    return values.view(-1, 1, 1, 1)


def length(delta: Tensor, norm: Norm) -> Tensor:
    flat = delta.flatten(1)
    if norm == "linf":  # on a CPU, `vector_norm` takes 30 times as long for this
        return flat.abs().amax(1)
    lengths: Tensor = torch.linalg.vector_norm(flat, ORDERS[norm], dim=1)
    return lengths


def unit(direction: Tensor, norm: Norm) -> Tensor:
    """Each image's direction scaled to length 1, however small it was. Zero stays zero."""
    tiny = torch.finfo(direction.dtype).tiny
    direction = direction / per_image(length(direction, "linf").clamp_min(tiny))  # or tiny squares would underflow
    return direction / per_image(length(direction, norm).clamp_min(tiny))


def shrink(delta: Tensor, norm: Norm, radius: Tensor | float) -> Tensor:
    """The nearest perturbation of at most this length. `radius` may differ by image."""
    flat = delta.flatten(1)
    limit = radius.view(-1, 1) if isinstance(radius, Tensor) else flat.new_full((1, 1), radius)
    if norm == "linf":
        flat = flat.clamp(-limit, limit)
    elif norm == "l2":
        flat = flat * (limit / length(delta, norm).clamp_min(1e-30).view(-1, 1)).clamp_max(1)
    elif norm == "l1":  # soft thresholding (Duchi et al. 2008)
        sizes = _descending(flat.abs()).double()
        thresholds = (sizes.cumsum(1) - limit) / torch.arange(1, flat.shape[1] + 1, device=flat.device)
        threshold = thresholds.amax(1, keepdim=True).clamp_min(0)
        flat = flat.sign() * (flat.abs().double() - threshold).clamp_min(0).to(flat.dtype)
    else:
        flat = flat * largest(flat.abs(), limit)
    return flat.view(delta.shape)


def largest(values: Tensor, count: Tensor | float) -> Tensor:
    """Marks the `count` largest values of each row, and never more: ties go to the first."""
    count = (values.new_zeros(len(values), 1) + count).clamp(0, values.shape[1]).long()
    least = _descending(values).gather(1, (count - 1).clamp_min(0))
    above, tied = values > least, values == least
    return above | (tied & (tied.cumsum(1) <= count - above.sum(1, keepdim=True)))


def _descending(rows: Tensor) -> Tensor:
    if rows.device.type == "cpu":  # NumPy's sort is vectorised, and many times faster
        return torch.from_numpy(np.sort(rows.detach().numpy())).flip(1)
    return rows.sort(1, descending=True).values


@dataclass(frozen=True)
class Ball:
    """The images within `eps` of a source image. Without `eps` there is no bound."""

    norm: Norm = "linf"
    eps: float | None = None

    @property
    def radius(self) -> float:
        return math.inf if self.eps is None else self.eps

    def distance(self, x: Tensor, adversarial: Tensor) -> Tensor:
        return length(adversarial.double() - x.double(), self.norm)

    def contains(self, distance: Tensor) -> Tensor:
        return distance <= self.radius + TOLERANCE

    def project(self, x: Tensor, adversarial: Tensor) -> Tensor:
        if self.norm == "linf":
            return (adversarial - x).clamp_(-self.radius, self.radius).add_(x).clamp_(0, 1)
        if self.norm == "l2":
            return (x + shrink(adversarial - x, "l2", self.radius * _INSIDE)).clamp_(0, 1)
        # Clipping first keeps a sparse budget from being spent on values that cannot move.
        if self.norm == "l0":
            return (x + shrink(adversarial.clamp(0, 1) - x, "l0", self.radius)).clamp_(0, 1)
        delta = shrink(adversarial.clamp(0, 1) - x, "l1", self.radius * _INSIDE)
        moved = x + delta
        # Rounded towards the source: over many values, rounding to nearest can outgrow a small radius's margin.
        return torch.where((moved - x).abs() > delta.abs(), torch.nextafter(moved, x), moved).clamp_(0, 1)

    def sample(self, x: Tensor, rng: torch.Generator) -> Tensor:
        """A random point: uniform in a Linf ball, in a random direction near the surface of the others."""
        noise = torch.empty(x.shape, device=x.device)
        if self.norm == "linf":
            return self.project(x, x + noise.uniform_(-self.radius, self.radius, generator=rng))
        noise.normal_(generator=rng)
        if self.norm != "l0":
            return self.project(x, x + unit(noise, self.norm) * self.radius)
        noisy = (x + noise).clamp_(0, 1)
        # On a plain background many changes tie. Less than one level of jitter keeps the top rows from winning.
        sizes = (noisy - x).abs_().add_(noise.uniform_(0, 1 / 512, generator=rng))
        return torch.where(largest(sizes.flatten(1), self.radius).view(x.shape), noisy, x)

    def ascent(self, gradient: Tensor) -> Tensor:
        """The step of length 1 that gains most, in Linf or L2."""
        return gradient.sign() if self.norm == "linf" else unit(gradient, self.norm)
