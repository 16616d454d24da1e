"""Faster ways to run a model. Each is used only while the whole model gives what it gives without it."""

import copy
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from bench.defenses.core.gradients import input_gradient, without_masks
from bench.defenses.core.memory import is_out_of_memory
from bench.defenses.core.model import Model
from bench.defenses.core.network import Network
from bench.defenses.core.seeding import seeded
from bench.observations import Notes

PLAIN_FLOAT32 = "BENCH_FLOAT32"  # an environment variable, so that it reaches workers and a cluster's jobs
_CHECKED_CALLS = (1, 32, 512)  # an attack's later images may take other paths through the model


class Tolerance(NamedTuple):
    logits: float  # the largest error, as a share of the logits' spread
    gradient: float  # the length of the error, as a share of the gradient's


_REORDERED = Tolerance(1e-4, 0.1)  # the same sums in another order; a ReLU at its kink may go either way
_ROUNDED = Tolerance(0.05, 0.7)


@dataclass(frozen=True)
class Speedup:
    name: str
    apply: Callable[[Network], object]  # in place
    tolerance: Tolerance = _REORDERED


CHANNELS_LAST = Speedup("channels-last", lambda network: network.lay_out(torch.channels_last))
BFLOAT16 = Speedup("bfloat16", lambda network: network.set_bfloat16(True), _ROUNDED)
TF32 = Speedup("tf32", lambda network: None, _ROUNDED)  # a setting of torch's, which `FastModel` makes for each pass

_copies: WeakKeyDictionary[Network, dict[tuple[Speedup, ...], Network | None]] = WeakKeyDictionary()


def is_plain_float32() -> bool:
    return os.environ.get(PLAIN_FLOAT32, "0") not in ("", "0")


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Emulating it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def has_tf32(device: torch.device) -> bool:
    return device.type == "cuda"


def rounding_speedups(device: torch.device, bfloat16: bool = True) -> list[Speedup]:
    return [TF32] * has_tf32(device) + [BFLOAT16] * (bfloat16 and has_fast_bfloat16(device))


@contextmanager
def float32_math(tf32: bool = False) -> Iterator[None]:
    """Float32 convolutions and products keep all their bits, whatever the caller has set, or use a GPU's TF32."""
    backends: Any = torch.backends
    on_gpu = (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul)
    operations = (*on_gpu, backends.mkldnn.conv, backends.mkldnn.rnn, backends.mkldnn.matmul)

    def choose(cudnn: bool, matmul: str, precisions: list[str]) -> None:
        # Torch's older flags raise when they are read unless they agree with the newer ones, so both are set.
        backends.cudnn.allow_tf32 = cudnn
        torch.set_float32_matmul_precision(matmul)
        for operation, precision in zip(operations, precisions, strict=True):
            operation.fp32_precision = precision

    cudnn, matmul, precisions = True, "highest", [operation.fp32_precision for operation in operations]
    with suppress(RuntimeError):
        cudnn = backends.cudnn.allow_tf32
    with suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    choose(tf32, "high" if tf32 else "highest", ["tf32" if tf32 else "ieee"] * 3 + ["ieee"] * 3)
    try:
        yield
    finally:
        choose(cudnn, matmul, precisions)


def forget_copies() -> None:
    """Free the fast copies, and with them the memory of their CUDA graphs."""
    _copies.clear()


class FastModel:
    """Runs a model with those of the candidate speed-ups that neither change it nor raise.

    It is compared with the plain model on the first few images of its first call, and again later. The networks'
    copies are kept, so do not edit a network afterwards.
    """

    def __init__(
        self, plain: Model, candidates: Sequence[Speedup], images: int, draws: int, notes: Notes | None = None
    ) -> None:
        self.plain = plain
        self.speedups = () if is_plain_float32() else tuple(candidates)
        self._images, self._draws = images, draws
        self._notes = notes or Notes()
        self._calls = Counter[bool]()

    def run[T](self, function: Callable[[Model], T], x: Tensor, gradients: bool = False) -> T:
        """`function(model)`, which runs the model on `x` and perhaps takes gradients."""
        self._calls[gradients] += 1
        if len(x) and self._calls[gradients] in _CHECKED_CALLS:
            self.check(x[: self._images], gradients)
        try:
            result = self._call(function, self.speedups)
        except Exception as error:
            if not self.speedups or is_out_of_memory(error):
                raise
        else:
            self._notes.speedups = sorted({*self._notes.speedups, *(speedup.name for speedup in self.speedups)})
            return result
        suspects = self.speedups
        self.check(x, gradients)
        if self.speedups == suspects:
            self.speedups = ()
        return self.run(function, x, gradients)

    def check(self, x: Tensor, gradients: bool) -> None:
        """Keep the speed-ups up to one that fails, and then each later one that passes beside those kept.

        The search starts from the end, where those that round are, which fail most often.
        """
        if not self.speedups:
            return
        expected = self._call(lambda model: self._sample(model, x, gradients), ())
        candidates = self.speedups
        while self.speedups and not self._agrees(self.speedups, x, gradients, expected):
            self.speedups = self.speedups[:-1]
        for candidate in candidates[len(self.speedups) + 1 :]:
            if self._agrees((*self.speedups, candidate), x, gradients, expected):
                self.speedups += (candidate,)

    def _call[T](self, function: Callable[[Model], T], speedups: tuple[Speedup, ...]) -> T:
        model = self.plain.with_networks(_fast_copy(member.network, speedups) for member in self.plain.members)
        with float32_math(TF32 in speedups):
            return function(model)

    def _agrees(self, speedups: tuple[Speedup, ...], x: Tensor, gradients: bool, expected: list[Tensor]) -> bool:
        try:
            logits, gradient = self._call(lambda model: self._sample(model, x, gradients), speedups)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return False
        plain_logits, plain_gradient = expected
        tolerance = max(speedup.tolerance for speedup in speedups)
        # Beside the boundary of two classes there is no spread, and the logits' size stands in for it.
        scale = (plain_logits.amax(-1) - plain_logits.amin(-1)).max() + 0.01 * plain_logits.abs().max()
        return bool(
            logits.shape == plain_logits.shape
            and (logits - plain_logits).abs().max() <= tolerance.logits * scale
            and (gradient - plain_gradient).norm() <= tolerance.gradient * plain_gradient.norm()
        )

    def _sample(self, model: Model, x: Tensor, gradients: bool) -> list[Tensor]:
        """Logits, and the gradient of a random mixture of them, on draws that are the same for every copy."""
        samples = []
        for draw in range(self._draws):
            with seeded(x.device, "check", draw) as rng, torch.set_grad_enabled(gradients):
                images = x.detach().requires_grad_(gradients)
                logits = without_masks(model.logits(images.clone(), rng))
                mixture = logits * torch.randn(logits.shape, generator=rng, device=x.device)
                samples.append((logits.detach(), input_gradient(mixture.sum(), images)))
        return [torch.stack(values).nan_to_num(0, 0, 0).double() for values in zip(*samples, strict=True)]


def _fast_copy(network: Network, speedups: tuple[Speedup, ...]) -> Network:
    if not speedups:
        return network
    copies = _copies.setdefault(network, {})
    if speedups not in copies:
        copies[speedups] = None  # what fails to build is not built again
        fast = copy.deepcopy(network).freeze()
        for speedup in speedups:
            speedup.apply(fast)
        copies[speedups] = fast
    if (found := copies[speedups]) is None:
        raise ValueError("these speed-ups do not apply to this network")
    return found
