"""Training on adversarial examples."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from defenses.core.defense import Defense
from defenses.core.model import Classifier


@dataclass(frozen=True)
class FastAT(Defense):
    """One signed step from a random start (Wong, Rice and Kolter 2020)."""

    eps: float = 8 / 255
    step_size: float | None = None  # 1.25 * eps if not given

    def __post_init__(self) -> None:
        if not 0 < self.eps < 1:
            raise ValueError(f"eps is in [0, 1] units; write {self.eps:g}/255 for 8-bit levels")

    def loss(self, classifier: Classifier, x: Tensor, y: Tensor, rng: torch.Generator) -> Tensor:
        lower, upper = (x - self.eps).clamp_(min=0), (x + self.eps).clamp_(max=1)
        start = (x + torch.empty_like(x).uniform_(-self.eps, self.eps, generator=rng)).clamp_(0, 1).requires_grad_()
        (gradient,) = torch.autograd.grad(functional.cross_entropy(classifier(start, rng), y), start)
        adversarial = (start.detach() + (self.step_size or 1.25 * self.eps) * gradient.sign()).clamp_(lower, upper)
        return super().loss(classifier, adversarial, y, rng)
