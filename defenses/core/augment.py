"""Training augmentation, on whole batches on their device."""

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
