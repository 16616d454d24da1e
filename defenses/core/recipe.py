"""How a network is trained."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults are those of the thesis's chapter 4, but for the number of epochs."""

    epochs: int = 10
    batch_size: int = 128
    lr: float = 0.2
    momentum: float = 0.9
    weight_decay: float = 5e-4
    schedule: Literal["triangle", "step", "constant"] = "triangle"
    peak: float = 0.5  # the share of training after which a triangle reaches `lr`
    step_epochs: int = 40  # a step schedule divides the rate by ten this often
    crop_padding: int = 4
    flip: bool = True

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "lr", "step_epochs"):
            if getattr(self, name) <= 0:
                raise ValueError(f"{name} must be above 0")
        for name in ("momentum", "weight_decay", "crop_padding"):
            if getattr(self, name) < 0:
                raise ValueError(f"{name} must not be negative")
        if not 0 < self.peak < 1:
            raise ValueError("peak must lie between 0 and 1")

    def rate(self, epoch: float) -> float:
        """The learning rate after this many epochs, fractions included."""
        if self.schedule == "step":
            return self.lr / 10.0 ** (epoch // self.step_epochs)
        if self.schedule == "triangle":
            progress = epoch / self.epochs
            return self.lr * min(progress / self.peak, (1 - progress) / (1 - self.peak))
        return self.lr
