"""A fitted stand-in for code that leaves torch (Yao et al. 2021)."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from bench.attacks.core.first_input import at_first_layer, first_input
from bench.attacks.core.rewired import Transform, rewire, skip
from bench.attacks.core.steps import Prepare, State
from bench.attacks.core.surrogates import with_surrogate_gradients
from bench.attacks.core.traits import probe_backward
from bench.attacks.core.view import View
from bench.attacks.model.backward import OWN, Backward, trial_draws
from bench.attacks.model.structure import linear_map, run_fixed
from bench.defenses.core.defense import straight_through
from bench.defenses.core.keys import Key
from bench.defenses.core.model import Classifier
from bench.defenses.core.network import Network

_VALUES = 256 * 32 * 32  # per channel, of all the images to fit on
_CROP = 32
_NOISE = 12 / 255  # at most
_BATCH, _RATE = 8, 0.01
_WIDTH, _LAYERS = 16, 3
_TRIAL_IMAGES = 16


@dataclass(frozen=True, kw_only=True)
class StandIn(Prepare):
    """Fits a map from an image to what the first layer receives, and takes gradients through that map.

    It is a small convolutional network or, if that predicts the code better, a linear map of each block.
    """

    steps: int = 1500  # of the network's fit

    results_version = 2

    def __post_init__(self) -> None:
        self.require_positive("steps")

    def fit(self, view: View, rng: torch.Generator) -> State:
        state: State = {}
        for index, member in enumerate(view.model.members):
            state |= _fitted(partial(_received, member), member.key, view, self.steps, rng).stored(str(index))
        return state

    def apply(self, view: View, state: State) -> View:
        if not state:
            return view
        models = tuple(
            model.with_members(_through(each, Backward.read(state, str(at))) for at, each in enumerate(model.members))
            for model in view.models
        )
        view.notes.unmasked += 1
        view.notes.unwrapped += 1
        return replace(view, models=models, traits=probe_backward(models[0], view.examples(2), view.traits))


def _received(member: Classifier, x: Tensor, key: Key, rng: torch.Generator) -> Tensor:
    return first_input(member, x, rng)


def _through(member: Classifier, backward: Backward) -> Classifier:
    def reconnect(x: Tensor, parts: list[int], inputs: Tensor) -> Tensor:
        if len(inputs) != len(x):  # the model may take its batch in parts
            x = x[sum(parts) :][: len(inputs)]
        parts.append(len(inputs))
        if len(inputs) != len(x):
            return inputs
        shape = x.shape if inputs.numel() == x.numel() else inputs.shape
        with torch.autocast(x.device.type, enabled=False):
            return straight_through(inputs, backward.stand_in(x, shape).reshape(inputs.shape).to(inputs))

    def logits(network: Network, x: Tensor, key: Key, rng: torch.Generator) -> Tensor:
        deployed = replace(member, network=network, key=key)

        def run(x: Tensor) -> Tensor:
            return at_first_layer(partial(reconnect, x, []), lambda: deployed(x.clone(), rng))

        return with_surrogate_gradients(run, x) if x.requires_grad else deployed(x, rng)

    return member if backward == OWN else rewire(member, release=skip, transform=skip, logits=logits)


@torch.no_grad()
def _fitted(stage: Transform, key: Key, view: View, steps: int, rng: torch.Generator) -> Backward:
    x = view.examples(max(_VALUES // (view.shape[1] * view.shape[2]), _BATCH))
    size = _NOISE * torch.rand(len(x), 1, 1, 1, generator=rng, device=x.device)
    x = (x + size * torch.randn(x.shape, generator=rng, device=x.device).sign()).clamp(0, 1)
    target = torch.cat([stage(part.clone(), key, rng) for part in x.split(view.batch)])
    if target.ndim != 4 or len(target) != len(x):
        return OWN
    network, error = _network(x, target, steps, rng)
    candidates = [network]
    if error > 0.1 and (matrix := linear_map(stage, key, view, rng)) is not None:  # it moves values far
        candidates.append(Backward("linear", (matrix,)))
    x = x[:_TRIAL_IMAGES]
    direction = torch.randn(run_fixed(stage, x, key).shape, generator=rng, device=x.device)
    return max(candidates, key=lambda each: each.gain(stage, key, x, direction, draws=trial_draws(view)))


@torch.enable_grad()
def _network(x: Tensor, target: Tensor, steps: int, rng: torch.Generator) -> tuple[Backward, float]:
    """With the share of the target's variance that it leaves. Only the gradient is used, so the scale is free."""
    x, target = functional.interpolate(x, target.shape[2:], mode="bilinear"), (target - target.mean()) / target.std()
    widths = [x.shape[1], *[_WIDTH] * (_LAYERS - 1), target.shape[1]]
    shapes = [(widths[-1], widths[0] + 1, 5, 5), *((new, old + 1, 3, 3) for old, new in pairwise(widths))]
    weights = [torch.randn(shape, generator=rng, device=x.device) / (4 * shape[1] ** 0.5) for shape in shapes]
    weights[0].zero_(), weights[-1].zero_()
    backward = Backward("network", tuple(weight.requires_grad_() for weight in weights))
    optimizer = torch.optim.Adam(weights, _RATE, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for _ in range(steps):
        rows = torch.randint(len(x), (_BATCH,), generator=rng, device=x.device)
        top, left = (
            int(torch.randint(max(side - _CROP, 0) + 1, (), generator=rng, device=x.device)) for side in x.shape[2:]
        )
        source, wanted = (each[rows, :, top : top + _CROP, left : left + _CROP] for each in (x, target))
        loss = functional.mse_loss(backward.stand_in(source, wanted.shape), wanted)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return Backward("network", tuple(weight.detach() for weight in weights)), float(loss.detach())
