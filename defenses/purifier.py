"""Purification by noise and denoising: a small form of DiffPure (Nie et al. 2022)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.defenses.core.defense import Defense, Shape
from bench.defenses.core.keys import Key
from bench.defenses.core.model import Classifier
from bench.defenses.core.network import Network

_DENOISER = "denoiser"  # the name of the network's submodule
_WIDTH = 16


@dataclass(frozen=True)
class Purifier(Defense):
    """Adds Gaussian noise and denoises, `steps` times over. The classifier is trained on clean images.

    Without a pretrained `denoiser`, a small one is trained beside the classifier, on a loss of its own.
    """

    results_version = 2

    sigma: float = 0.05
    steps: int = 2
    denoiser: nn.Module | None = None  # maps a noisy image to the clean one

    def __post_init__(self) -> None:
        if not 0 < self.sigma < math.inf:
            raise ValueError("sigma must be above 0")
        if self.steps < 1:
            raise ValueError("steps must be at least 1")

    def adapt(self, network: Network, shape: Shape) -> Network:
        if self.denoiser is None:
            network.add_module(_DENOISER, Denoiser(shape[0]).to(network.device))
        return network

    def loss(self, classifier: Classifier, x: Tensor, y: Tensor, rng: torch.Generator) -> Tensor:
        x = classifier.preprocess(x, rng)
        loss = functional.cross_entropy(classifier.network(x), y)
        if self.denoiser is not None:
            return loss
        # The root, since the gradient of so small a squared error loses to the classifier's weight decay.
        return loss + functional.mse_loss(self._step(classifier.network, x, rng), x).sqrt()

    def logits(self, network: Network, x: Tensor, key: Key, rng: torch.Generator) -> Tensor:
        return network(self.purify(network, x, rng))

    def purify(self, network: Network, x: Tensor, rng: torch.Generator) -> Tensor:
        for _ in range(self.steps):
            x = self._step(network, x, rng)
        return x.clamp(0, 1)

    def _step(self, network: Network, x: Tensor, rng: torch.Generator) -> Tensor:
        denoiser = network.get_submodule(_DENOISER) if self.denoiser is None else self.denoiser
        denoised: Tensor = denoiser(x + self.sigma * torch.randn(x.shape, generator=rng, device=x.device))
        return denoised


class Denoiser(nn.Module):
    """Three convolutions that predict the noise, as in DnCNN (Zhang et al. 2017)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.noise = nn.Sequential(
            nn.Conv2d(channels, _WIDTH, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(_WIDTH, channels, 3, padding=1),
        )

    def forward(self, x: Tensor) -> Tensor:
        noise: Tensor = self.noise(x - 0.5)
        return x - noise
