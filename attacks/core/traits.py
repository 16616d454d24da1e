"""What a model does, found by running it and never by asking it."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bench.attacks.core.error_diffusion import ErrorDiffusion
from bench.attacks.core.inner import inner_classifiers
from bench.attacks.core.losses import margin
from bench.attacks.core.surrogates import with_surrogate_gradients
from bench.attacks.core.tap import Tapped, tap
from bench.defenses.core.gradients import input_gradient, without_masks
from bench.defenses.core.memory import is_out_of_memory
from bench.defenses.core.model import Classifier, Model
from bench.defenses.core.seeding import seeded
from bench.defenses.core.speedups import float32_math
from bench.observations import Gradient, Traits

RESULTS_VERSION = 2  # raise it if the same model would get other traits
_DRAWS = 8  # a defense may be random on only some of its calls
_SATURATED = 80  # exp(-88) is the least that float32 holds in full
# Of the finite difference: far below one 8-bit level, and above float32's rounding. A deep network on large images
# bends within the longer ones.
_STEPS = (1e-4, 2e-5, 4e-6)
_LEAVES_TORCH = re.compile("requires? grad")  # in the errors of NumPy, Pillow and `out=`
_GRADIENT_ERRORS = (RuntimeError, TypeError, ValueError, AttributeError)
_CONSISTENT = 0.8  # the share of a change that is the same on every draw
_WAY_OUT = 32 / 255  # of a dead zone
_MANY_VALUES = 0.01


def probe(model: Model, x: Tensor) -> Traits:
    """Run the model on a few images. Raises if it cannot classify them."""
    with float32_math(), torch.no_grad():
        draws = [_draw(model, x, own=draw, others=draw) for draw in range(_DRAWS)]
        same_rng = (_draw(model, x, own=0, others=draw) for draw in range(1, _DRAWS))
        logits = draws[0][0]
        with (calls := _Calls()):
            taps = [_tap(member, x, 0) for member in model.members]
        altered = any(_moved(each.result[:, : each.logits.shape[1]], each.logits) for each in taps)
        # One-hot outputs hide a draw unless it changes a label.
        random_inside = any(
            _moved(one.logits, _tap(each, x, 1).logits) for one, each in zip(taps, model.members, strict=True)
        )
        random = random_inside or any(_differ(draws[0], other) for other in draws[1:])
        traits = Traits(
            keyed=any(member.key for member in model.members),
            random=random,
            undeclared_randomness=random and any(_differ(draws[0], other) for other in same_rng),
            probabilities=bool((logits >= 0).all() and ((logits.sum(2) - 1).abs() < 1e-4).all()),
            saturated=bool((logits.amax(2) - logits.amin(2)).max() > _SATURATED),
            batch_dependent=_depends_on_batch(model, x, _DRAWS if random else 1),
            inner_classifiers=len(inner_classifiers(model, x)),
            voters=max(len(each.passes) for each in taps),
            own_gradients=calls.take_gradients,
            leaves_torch=calls.leave_torch,
        )
        traits = probe_backward(model, x, traits)
        try:
            kinds = {_gradient_kind(member, x) for member in model.members}
            # One draw's dead zones are not another's, and averaging over draws fills them.
            dead_zones = not random and any(_has_dead_zones(each, x) for each in model.members)
        except _GRADIENT_ERRORS as error:
            if is_out_of_memory(error):
                raise
            kinds, dead_zones = {"none"}, False
        masked = altered or (kinds != {"true"} and not all(_head_passes_gradient(each, x) for each in model.members))
        diffuses_error = not random and kinds != {"true"} and ErrorDiffusion.find(model.members[0], x) is not None
    gradient: Gradient = "none" if "none" in kinds else "approximate" if "approximate" in kinds else "true"
    return replace(
        traits, gradient=gradient, masked_logits=masked, dead_zones=dead_zones, diffuses_error=diffuses_error
    )


def probe_backward(model: Model, x: Tensor, traits: Traits) -> Traits:
    """The traits, with those that another backward pass changes found anew."""
    sizes: dict[int, int] = {}

    def count(saved: Tensor) -> Tensor:
        if saved.layout == torch.strided and saved.grad_fn:  # and so not a weight
            sizes[saved.untyped_storage().data_ptr()] = saved.untyped_storage().nbytes()
        return saved.detach()

    x = x[:2]
    try:
        with float32_math():
            first = [_gradient(member, x, 0) for member in model.members]
            with torch.autograd.graph.saved_tensors_hooks(count, lambda saved: saved):
                second = [_gradient(member, x, 1) for member in model.members]
    except _GRADIENT_ERRORS as error:
        if is_out_of_memory(error):
            raise
        # Any other error must recur in the attack that asks for a gradient, unless BPDA replaces its stage.
        return replace(traits, tracks_gradients=not (traits.own_gradients or _LEAVES_TORCH.search(str(error))))
    noisy, megabytes = any(map(_differ, first, second)), sum(sizes.values()) // len(x) // 2**20
    return replace(traits, tracks_gradients=True, noisy_gradient=noisy, gradient_megabytes=megabytes)


class _Calls(TorchFunctionMode):
    """Notes what the torch functions that are called do."""

    take_gradients = leave_torch = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        self.take_gradients |= name in ("backward", "grad")
        if name in ("numpy", "__array__", "tolist"):  # of images or features, and not of a few drawn integers
            self.leave_torch |= args[0].ndim > 1 and args[0].dtype != torch.long
        return func(*args, **(kwargs or {}))


@torch.enable_grad()
def _head_passes_gradient(classifier: Classifier, x: Tensor) -> bool:
    """Whether a surrogate gradient leads from each image's outputs back to its transformed form."""
    with seeded(x.device, "probe") as rng:
        with torch.no_grad():
            x = classifier.preprocess(x.clone(), rng)
        network, key = classifier.network, classifier.key
        logits = with_surrogate_gradients(lambda x: classifier.defense.logits(network, x, key, rng), x.requires_grad_())
    logits = without_masks(logits)
    return bool(input_gradient(margin(logits, logits.argmax(1)).sum(), x).flatten(1).any(1).all())


def _tap(classifier: Classifier, x: Tensor, draw: int) -> Tapped:
    with seeded(x.device, "tap", draw) as rng:
        return Tapped(*map(without_masks, tap(classifier.network, lambda: classifier(x.clone(), rng))))


def _draw(model: Model, x: Tensor, own: int, others: int) -> tuple[Tensor, Tensor]:
    """Logits and labels, with one seed for `rng` and another for the global generators."""
    with seeded(x.device, "probe", others):
        logits = model.logits(x.clone(), torch.Generator(x.device).manual_seed(own))
        return without_masks(logits), model.defense.vote(logits)


def _differ(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> bool:
    return _moved(first[0], second[0]) or not torch.equal(first[1], second[1])


def _moved(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).abs().max() > 1e-5 * first.abs().max())


def _run(classifier: Classifier, x: Tensor) -> Tensor:
    """Always the same draw."""
    with seeded(x.device, "probe") as rng:
        return without_masks(classifier(x.clone(), rng))


@torch.enable_grad()
def _gradient(classifier: Classifier, x: Tensor, backward_draw: int = 0) -> tuple[Tensor, Tensor]:
    """The margin's gradient, and the labels that it is the margin of."""
    x = x.detach().requires_grad_()
    logits = _run(classifier, x)
    labels = logits.argmax(1)
    with seeded(x.device, "backward", backward_draw):
        return input_gradient(margin(logits, labels).sum(), x), labels


def _gradient_kind(classifier: Classifier, x: Tensor) -> Gradient:
    """Compare the slope that the gradient promises, along its own sign, with the slope that is there."""
    x = _jittered(x)
    gradient, labels = _gradient(classifier, x)
    promised = gradient.abs().sum((1, 2, 3))
    if not (promised > 0).any():
        return "none"
    for size in _STEPS:
        step = size * gradient.sign().nan_to_num()
        found = (margin(_run(classifier, x + step), labels) - margin(_run(classifier, x - step), labels)) / (2 * size)
        if ((found / promised - 1).abs() < 0.15).float().mean() >= 0.75:
            return "true"
    return "approximate"


def _depends_on_batch(model: Model, x: Tensor, draws: int) -> bool:
    """The same images go before faint and before harsh ones. A random model must move the same way on every draw."""
    kept = 0.1 + 0.8 * x[: (len(x) + 1) // 2]
    faint, harsh = (
        torch.stack([_draw(model, torch.cat([kept, mates]), draw, draw)[0][:, : len(kept)] for draw in range(draws)])
        for mates in (0.4 + 0.2 * kept, (kept < kept.mean()).float())
    )
    change = faint - harsh
    is_consistent = change.mean(0).square().sum() > _CONSISTENT * change.square().mean(0).sum()
    return bool(is_consistent and change.abs().max() > 1e-4 * faint.abs().max())


def _has_dead_zones(classifier: Classifier, x: Tensor) -> bool:
    """Values that are never used, such as those that a crop removes, stay without a gradient wherever they move."""
    x = _jittered(x)
    dead = _gradient(classifier, x)[0] == 0
    if not dead.any():
        return False
    up, down = (_gradient(classifier, (x + way * dead).clamp(0.02, 0.98))[0] != 0 for way in (_WAY_OUT, -_WAY_OUT))
    return bool((dead & (up | down)).float().mean() > _MANY_VALUES)


def _jittered(x: Tensor) -> Tensor:
    """Away from the box's edges and the ties of flat regions."""
    with seeded(x.device, "jitter") as rng:
        return 0.02 + 0.94 * x + 0.02 * torch.rand(x.shape, generator=rng, device=x.device)
