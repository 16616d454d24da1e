"""The one training loop."""

import math
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from bench.defenses.core.augment import ResizedCrop, crop_and_flip, distort
from bench.defenses.core.backprop import backprop_for
from bench.defenses.core.images import Images
from bench.defenses.core.memory import is_out_of_memory
from bench.defenses.core.model import Classifier, Model
from bench.defenses.core.network import Network
from bench.defenses.core.parts import freezing_others, learned_weights
from bench.defenses.core.recipe import Recipe
from bench.defenses.core.seeding import seeded
from bench.defenses.core.speedups import CHANNELS_LAST, TF32, FastModel, Speedup, float32_math, rounding_speedups

_CHECKED_IMAGES = 4


@dataclass
class Training:
    """Trains a classifier's network in place. Each epoch is seeded alone, so a resumed run equals an unbroken one."""

    results_version: ClassVar[int] = 1  # of the loop, the augmentation and the built-in networks

    classifier: Classifier
    data: Images
    recipe: Recipe
    seed: int

    def __post_init__(self) -> None:
        self.network = self.classifier.network.freeze()
        example, _ = self.data.take(0, _CHECKED_IMAGES, self.network.device)
        _, channels, height, width = example.shape
        self.recipe.validate(self.classifier.defense, (channels, height, width))
        self._use(_speedups_for(self.classifier, example))
        self.trainable = _trainable(self.network)
        for weight in self.trainable:
            weight.requires_grad_()
        self.curve: list[dict[str, float]] = []
        self.optimizer = _optimizer(self.network, self.recipe)
        self.backprop = backprop_for(self.classifier)

    def run(self) -> None:
        for _ in self.epochs():
            pass

    def epochs(self) -> Iterator[int]:
        """Train the remaining epochs, yielding the number done after each. The network ends frozen, in float32."""
        for epoch in range(len(self.curve), self.recipe.epochs):
            started = time.perf_counter()
            with seeded(self.network.device, "training", self.seed, epoch) as rng, torch.enable_grad():
                loss = self._train_epoch(epoch, rng)
            if not math.isfinite(loss):
                raise FloatingPointError(f"the training loss became {loss} in epoch {epoch + 1}; try a lower lr")
            self.curve.append({"epoch": epoch + 1, "loss": loss, "seconds": time.perf_counter() - started})
            yield epoch + 1
        self.network.zero_grad()
        self._use(())
        self.network.freeze()

    def _use(self, speedups: tuple[Speedup, ...]) -> None:
        self.speedups = speedups
        self.network.set_bfloat16(False)
        self.network.lay_out(torch.contiguous_format)
        for speedup in speedups:
            speedup.apply(self.network)

    def _backprop(self, x: Tensor, y: Tensor) -> Tensor:
        try:
            with float32_math(TF32 in self.speedups):
                return self.backprop(x, y)
        except Exception as error:
            if not self.speedups or is_out_of_memory(error):
                raise
        self._use(())
        self.load_state_dict(self.state_dict())  # for the optimizer's layout
        return self._backprop(x, y)

    def _train_epoch(self, epoch: int, rng: torch.Generator) -> float:
        stage, start = self.recipe.stage_at(epoch)
        self.network.train()
        for group in self.optimizer.param_groups:
            if group["depth"] < 1:
                for parameter in group["params"]:
                    parameter.requires_grad_(stage.layers == "all" and parameter in self.trainable)
        if not start:  # a new stage may have other batches and other layers to train
            self.backprop = backprop_for(self.classifier)
        self.backprop.begin_epoch(rng)
        steps = self.data.batch_count(stage.batch_size)
        total = torch.zeros((), device=self.network.device)  # summed on the device, so that no step waits for it
        for step, (x, y) in enumerate(augmented_batches(self.data, stage, rng)):
            self._follow_schedule(stage, start + (step + 0.5) / steps)
            with nullcontext() if step else freezing_others(self.classifier):  # the loss may have a teacher
                total += self._backprop(x, y)
            self.optimizer.step()
        return total.item() / steps

    def _follow_schedule(self, stage: Recipe, epoch: float) -> None:
        momentum = stage.momentum_at(epoch)
        for group in self.optimizer.param_groups:
            group["lr"] = stage.rate(epoch, group["depth"])
            group |= {"momentum": momentum} if stage.optimizer == "sgd" else {"betas": (momentum, stage.beta2)}

    def state_dict(self) -> dict[str, Any]:
        return {"network": self.network.state_dict(), "optimizer": self.optimizer.state_dict(), "curve": self.curve}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.curve = list(state["curve"])
        # A fused step walks raw memory, so its state must have the parameter's layout, whatever a file did to that.
        for parameter, moments in self.optimizer.state.items():
            for name, moment in moments.items():
                if name != "step":
                    moments[name] = torch.empty_like(parameter).copy_(moment)


def augmented_batches(data: Images, stage: Recipe, rng: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
    """One epoch of a recipe without phases."""
    if stage.crop_size:
        batches = data.cropped_batches(stage.batch_size, ResizedCrop(stage.crop_size, stage.resize), rng)
    else:
        batches = data.batches(stage.batch_size, rng)
    for x, y in batches:
        x = crop_and_flip(x, stage.crop_padding, stage.flip, rng)
        yield distort(x, rng) if stage.distort else x, y


def _trainable(network: Network) -> set[nn.Parameter]:
    """Weights that the network's author fixed stay fixed, unless all of them were."""
    learned = {weight for weight in learned_weights(network) if weight.is_floating_point()}
    weights = {name: weight for name, weight in network.named_parameters() if weight in learned}
    return {weights[name] for name in weights.keys() - network.fixed_weights or weights}


def _speedups_for(classifier: Classifier, example: Tensor) -> tuple[Speedup, ...]:
    device = example.device
    narrow = device.type == "cpu" and any(map(_breaks_in_channels_last, classifier.network.modules()))
    candidates = [CHANNELS_LAST] * (not narrow) + rounding_speedups(device)
    fast = FastModel(Model(classifier.defense, (classifier,)), candidates, len(example), draws=2)
    fast.check(example, gradients=False)
    return fast.speedups


def _breaks_in_channels_last(module: nn.Module) -> bool:
    """With AVX2, oneDNN's weight gradient of a narrow, strided 1 x 1 convolution corrupts memory (torch 2.14)."""
    if not isinstance(module, nn.Conv2d):
        return False
    return module.kernel_size == (1, 1) and module.stride != (1, 1) and module.in_channels // module.groups < 16


def _optimizer(network: Network, recipe: Recipe) -> torch.optim.Optimizer:
    """Fused: one kernel a group of parameters. There are only as many groups as the recipe tells apart."""
    layered = any(stage.layers == "last" or stage.first_layers_lr for stage in recipe.stages())
    depths = _depths(network) if layered else {}
    batch_norms = (module for module in network.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm))
    undecayed = set() if recipe.decay_batch_norm else {p for module in batch_norms for p in module.parameters()}
    members: dict[tuple[float, float], list[nn.Parameter]] = {}
    for parameter in network.parameters():
        decay = 0.0 if parameter in undecayed else recipe.weight_decay
        members.setdefault((depths.get(parameter, 1.0), decay), []).append(parameter)
    groups = [{"params": group, "depth": depth, "weight_decay": decay} for (depth, decay), group in members.items()]
    if recipe.optimizer == "adamw":
        return torch.optim.AdamW(groups, recipe.lr, (recipe.momentum, recipe.beta2), fused=True)
    return torch.optim.SGD(groups, recipe.lr, recipe.momentum, fused=True)


def _depths(network: Network) -> dict[nn.Parameter, float]:
    """0 for the first half of the layers, 0.5 for the second, and 1 for the last linear one, which classifies."""
    learned = learned_weights(network)
    layers = [module for module in network.modules() if learned.intersection(module.parameters(recurse=False))]
    last = ([layer for layer in layers if isinstance(layer, nn.Linear)] or layers)[-1]
    layers.remove(last)
    depths = {
        parameter: 0.0 if index < len(layers) / 2 else 0.5
        for index, layer in enumerate(layers)
        for parameter in layer.parameters(recurse=False)
    }
    return depths | dict.fromkeys(last.parameters(), 1.0)
