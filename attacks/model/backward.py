"""The backward passes that can stand in for a function's own, and how well each predicts what the function does."""

from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bench.attacks.core.rewired import Transform
from bench.attacks.core.steps import State
from bench.attacks.core.surrogates import with_surrogate_gradients
from bench.attacks.core.view import View
from bench.attacks.model.structure import run_fixed
from bench.defenses.core.blocks import from_blocks, to_blocks
from bench.defenses.core.defense import straight_through
from bench.defenses.core.gradients import allowing_backward, input_gradient, without_masks
from bench.defenses.core.keys import Key
from bench.defenses.core.memory import is_out_of_memory

TRIAL_STEP = 8 / 255
CLEARLY_BETTER = 1.05
_TRIAL_DRAWS = 16  # of a random model: what suits one draw may be of no use on the others
_NO_BACKWARD_PASS = -1e-9  # as a gain: below that of any other
_GRADIENT_SCALE = 1e-4  # as small as real gradients, or noise added to them would go unnoticed


def trial_draws(view: View) -> int:
    return _TRIAL_DRAWS if view.traits.random else 1


class Backward(NamedTuple):
    kind: str  # own, surrogates, or one of `_STAND_INS`
    weights: tuple[Tensor, ...] = ()

    def stored(self, name: str) -> State:
        weights = self.weights or (torch.empty(0),)
        return {} if self == OWN else {f"{name}:{self.kind}:{index}": each for index, each in enumerate(weights)}

    @classmethod
    def read(cls, state: State, name: str) -> "Backward":
        keys = sorted(key for key in state if key.startswith(f"{name}:"))
        return cls(keys[0].split(":")[1], tuple(state[key] for key in keys if state[key].numel())) if keys else OWN

    def stand_in(self, x: Tensor, shape: torch.Size) -> Tensor:
        """A differentiable image of `x`, of this shape."""
        return _STAND_INS[self.kind](x, shape, *self.weights)

    def behind(self, stage: Transform) -> Transform:
        """The stage, with this backward pass."""

        def run(x: Tensor, key: Key, rng: torch.Generator) -> Tensor:
            if self.kind == "own" or not x.requires_grad:
                return stage(x, key, rng)
            if self.kind == "surrogates":
                return with_surrogate_gradients(lambda x: stage(x, key, rng), x)
            with torch.no_grad():
                value = allowing_backward(lambda x: stage(x, key, rng), x.detach())
            return straight_through(value, self.stand_in(x, value.shape))

        return run

    def gain(
        self, stage: Transform, key: Key, x: Tensor, direction: Tensor, step: float = TRIAL_STEP, draws: int = 1
    ) -> float:
        """How far one signed step along this backward pass really moves the output in `direction`, on average."""
        try:
            return fmean(self._gain(stage, key, x, direction, step, draw) for draw in range(draws))
        except Exception as error:
            if self.kind != "own" or is_out_of_memory(error):
                raise
            return _NO_BACKWARD_PASS  # the stage's own is broken, and another takes its place

    @torch.enable_grad()
    def _gain(self, stage: Transform, key: Key, x: Tensor, direction: Tensor, step: float, draw: int) -> float:
        def along(output: Tensor) -> Tensor:
            return ((without_masks(output) if output.ndim == 2 else output) * direction).mean()

        source = x.detach().requires_grad_()
        output = run_fixed(self.behind(stage), source, key, draw)
        if not output.requires_grad or output.shape != direction.shape:  # a draw may choose the size too
            return _NO_BACKWARD_PASS
        start = along(output)
        gradient = input_gradient(_GRADIENT_SCALE * direction.numel() * start, source)
        if not gradient.any():
            return _NO_BACKWARD_PASS
        with torch.no_grad():
            moved = (x + step * gradient.sign().nan_to_num()).clamp(x.min().clamp_max(0), x.max().clamp_min(1))
            return max(float(along(run_fixed(stage, moved, key, draw)) - start), 0.0)


OWN, SURROGATES, IDENTITY = Backward("own"), Backward("surrogates"), Backward("identity")


def _resampling(x: Tensor, shape: torch.Size, rows: Tensor, columns: Tensor) -> Tensor:
    return rows.T @ x @ columns


def _linear(x: Tensor, shape: torch.Size, matrix: Tensor) -> Tensor:
    block = (matrix.shape[0], matrix.shape[1])
    return from_blocks(to_blocks(x, block) @ matrix.flatten(0, 2), block)


def _network(x: Tensor, shape: torch.Size, direct: Tensor, *layers: Tensor) -> Tensor:
    """A convolution beside a few layers of them. Each filter's last input channel meets a constant, as its bias."""

    def convolve(x: Tensor, filters: Tensor) -> Tensor:
        padded = functional.pad(x, [filters.shape[2] // 2] * 4, mode="replicate")
        return functional.conv2d(padded, filters[:, :-1], filters[:, -1, 0, 0])

    x = hidden = 4 * (x if x.shape[2:] == shape[2:] else functional.interpolate(x, shape[2:], mode="bilinear")) - 2
    for filters in layers[:-1]:
        hidden = functional.gelu(convolve(hidden, filters))
    return convolve(x, direct) + convolve(hidden, layers[-1])


_STAND_INS: dict[str, Callable[..., Tensor]] = {
    "identity": lambda x, shape: x,
    "resampling": _resampling,
    "linear": _linear,
    "network": _network,
}
