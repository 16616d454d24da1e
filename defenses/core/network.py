"""A network as the rest of the project sees it: [0, 1] images in, float32 logits out."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from bench.defenses.core.interface import Interface
from bench.defenses.core.modules import deep_copy, freeze, held


class Network(nn.Module):
    """Any classifying module, with its input normalisation inside and a switch for reduced precision."""

    mean: Tensor
    std: Tensor

    def __init__(self, body: nn.Module, mean: Sequence[float] = (0.0,), std: Sequence[float] = (1.0,)) -> None:
        super().__init__()
        self.body = body
        self.fixed_weights = {f"body.{name}" for name, weight in body.named_parameters() if not weight.requires_grad}
        self.parts: list[nn.Module] = []  # the pretrained modules that a defense added, which are never trained
        self.input_shape: tuple[int, ...] | None = None  # if its defense gives it another than the images'
        self.interface = Interface()
        self.use_bfloat16 = False
        self.memory_format = torch.contiguous_format
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(-1, 1, 1))

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def normalize(self, x: Tensor) -> Tensor:
        if x.ndim != 4:  # a defense's features, which have no channels
            return (x - self.mean.flatten()) / self.std.flatten() if x.ndim < 3 else (x - self.mean) / self.std
        # `to` also sets the strides of one-channel images, which `contiguous` leaves as they are.
        return ((x - self.mean) / self.std).to(memory_format=self.memory_format)

    def precision(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.use_bfloat16, cache_enabled=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.classify(self.normalize(x))

    def classify(self, normalized: Tensor) -> Tensor:
        with self.precision():
            return self.interface(self.body, normalized)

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

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for part in self.parts:
            part.eval()
        return self

    def freeze(self) -> Self:
        freeze(self)
        return self

    def lay_out(self, memory_format: torch.memory_format) -> None:
        for network in self._networks():
            network.memory_format = memory_format
        for weight in self.parameters():
            if weight.ndim == 4:
                weight.data = weight.data.to(memory_format=memory_format)

    def set_bfloat16(self, enabled: bool) -> None:
        for network in self._networks():
            network.use_bfloat16 = enabled

    def _networks(self) -> list["Network"]:
        """Itself and any inside it, as in a model from `bench.load_model`, which would undo its settings."""
        return [module for module in self.modules() if isinstance(module, Network)]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to`, `float` and the like also reach the tensors that torch does not know of."""
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for tensor in held(held(self, nn.Module), Tensor, closures=False):
            converted = fn(tensor.data)
            if (converted.dtype, converted.device) != (tensor.dtype, tensor.device):
                tensor.data = converted
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(deep_copy(vars(self), memo))
        return twin
