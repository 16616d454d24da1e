"""A network as the rest of the project sees it: [0, 1] images in, float32 logits out."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn


class Network(nn.Module):
    """Any classifying module, with its input normalisation inside and a switch for reduced precision."""

    mean: Tensor
    std: Tensor

    def __init__(self, body: nn.Module, mean: Sequence[float] = (0.0,), std: Sequence[float] = (1.0,)) -> None:
        super().__init__()
        self.body = body
        self.use_bfloat16 = False
        self.memory_format = torch.contiguous_format
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(-1, 1, 1))

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def normalize(self, x: Tensor) -> Tensor:
        # `to` also sets the strides of one-channel images, which `contiguous` leaves as they are.
        return ((x - self.mean) / self.std).to(memory_format=self.memory_format)

    def precision(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.use_bfloat16, cache_enabled=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.normalize(x)
        with self.precision():
            logits: Tensor = self.body(x)
        return logits.float()

    if TYPE_CHECKING:

        def __call__(self, x: Tensor) -> Tensor: ...

    def stages(self) -> dict[str, nn.Module]:
        """The body's named stages, in order. A defense that reaches inside runs them itself: hooks miss CUDA graphs."""
        if type(self.body).forward is not nn.Sequential.forward:
            raise ValueError(
                f"this defense works between a network's stages, and {type(self.body).__name__} has none; "
                "use a built-in network, or a torch.nn.Sequential of named stages"
            )
        return {name: stage for name, stage in self.body._modules.items() if stage is not None}

    def input_shapes(self, shape: tuple[int, ...], modules: Sequence[nn.Module]) -> list[tuple[int, ...]]:
        """The shape that each of these modules receives for one image."""
        seen: dict[nn.Module, tuple[int, ...]] = {}
        was_training = self.training
        with ExitStack() as hooks, torch.no_grad():
            for module in modules:
                hooks.enter_context(module.register_forward_pre_hook(lambda m, x: seen.update({m: x[0].shape[1:]})))
            self.eval().body(torch.zeros(1, *shape, device=self.device))
        self.train(was_training)
        return [tuple(seen[module]) for module in modules]

    def freeze(self) -> "Network":
        return self.eval().requires_grad_(False)

    def lay_out(self, memory_format: torch.memory_format) -> None:
        self.memory_format = memory_format
        self.to(memory_format=memory_format)

    def prefer_channels_last(self, example: Tensor) -> None:
        """Switch to the layout in which convolutions are fastest, unless the module cannot run in it."""
        if self.device.type == "cpu" and any(map(_breaks_in_channels_last, self.modules())):
            return
        was_training = self.training
        self.eval().lay_out(torch.channels_last)
        try:
            with torch.no_grad():
                self(example)
        except RuntimeError:  # `Tensor.view` refuses channels-last feature maps, and many networks flatten with it
            self.lay_out(torch.contiguous_format)
        self.train(was_training)


def _breaks_in_channels_last(module: nn.Module) -> bool:
    """With AVX2, oneDNN's weight gradient of a narrow, strided 1 x 1 convolution corrupts memory (torch 2.14)."""
    if not isinstance(module, nn.Conv2d) or not module.weight.requires_grad:
        return False
    return module.kernel_size == (1, 1) and module.stride != (1, 1) and module.in_channels // module.groups < 16


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Emulating it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


@contextmanager
def full_float32() -> Iterator[None]:
    """Turn off TF32, with which cuDNN by default rounds a float32 convolution's inputs to 10 bits."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
