"""The one training loop."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from defenses.core.augment import crop_and_flip
from defenses.core.images import Images
from defenses.core.model import Classifier
from defenses.core.network import has_fast_bfloat16
from defenses.core.recipe import Recipe
from defenses.core.seeding import seeded


@dataclass
class Training:
    """Trains a classifier's network in place. Each epoch is seeded alone, so a resumed run equals an unbroken one."""

    classifier: Classifier
    data: Images
    recipe: Recipe
    seed: int

    def __post_init__(self) -> None:
        self.network = self.classifier.network.requires_grad_(True)
        self.network.prefer_channels_last(self.data.take(0, 2, self.network.device)[0])
        self.curve: list[dict[str, float]] = []
        self.optimizer = torch.optim.SGD(
            self.network.parameters(),
            lr=self.recipe.lr,
            momentum=self.recipe.momentum,
            weight_decay=self.recipe.weight_decay,
            fused=True,  # one kernel for all parameters
        )

    def run(self) -> None:
        for _ in self.epochs():
            pass

    def epochs(self) -> Iterator[int]:
        """Train the remaining epochs, yielding the number done after each. The network ends frozen, in float32."""
        self.network.bfloat16 = has_fast_bfloat16(self.network.device)
        for epoch in range(len(self.curve), self.recipe.epochs):
            started = time.perf_counter()
            with seeded(self.network.device, "training", self.seed, epoch) as rng, torch.enable_grad():
                loss = self._train_epoch(epoch, rng)
            if not math.isfinite(loss):
                raise FloatingPointError(f"the training loss became {loss} in epoch {epoch + 1}; try a lower lr")
            self.curve.append({"epoch": epoch + 1, "loss": loss, "seconds": time.perf_counter() - started})
            yield epoch + 1
        self.network.bfloat16 = False
        self.network.zero_grad()
        self.network.freeze().lay_out(torch.contiguous_format)

    def _train_epoch(self, epoch: int, rng: torch.Generator) -> float:
        self.network.train()
        steps = self.data.batch_count(self.recipe.batch_size)
        total = torch.zeros((), device=self.network.device)  # summed on the device, so that no step waits for it
        for step, (x, y) in enumerate(self.data.batches(self.recipe.batch_size, rng)):
            for group in self.optimizer.param_groups:
                group["lr"] = self.recipe.rate(epoch + (step + 0.5) / steps)
            x = crop_and_flip(x, self.recipe.crop_padding, self.recipe.flip, rng)
            loss = self.classifier.defense.loss(self.classifier, x, y, rng)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            total += loss.detach()
        return total.item() / steps

    def state_dict(self) -> dict[str, Any]:
        return {"network": self.network.state_dict(), "optimizer": self.optimizer.state_dict(), "curve": self.curve}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.curve = state["curve"]
