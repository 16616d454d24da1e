"""Finding a model's last layers, and the features that a new readout can use there."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from bench.defenses.core.defense import Defense
from bench.defenses.core.model import Classifier, Model
from bench.defenses.core.modules import deep_copy, held
from bench.runner.judge import Judge

# By the number of a module in `copy_of`'s list. The module that finished last comes last.
Features = dict[int, Tensor]

_COMPILED = fx.GraphModule  # as from `torch.export`; its copies lose a replaced `forward`
_MOST_VIEWS = 10


def copy_of(model: Model) -> tuple[Model, list[nn.Module]]:
    """Also returns the copy's modules whose `forward` may be replaced."""
    model = model.with_networks(deep_copy(member.network) for member in model.members)
    return model, [module for member in model.members for module in _replaceable(member)]


def _replaceable(member: Classifier) -> Iterator[nn.Module]:
    """No module around a compiled network counts, since an attack on that network alone would miss the readout."""
    network = member.network
    if isinstance(network.body, _COMPILED) and type(member.defense).logits is Defense.logits:
        yield network
    for module in held(network, nn.Module):
        is_compiled = any(isinstance(part, _COMPILED) for part in module.modules())
        if not is_compiled and any(weight.ndim > 1 for weight in module.parameters()):
            yield module


class Recorder:
    """Reads the input of each linear layer that gives logits, and the logits of any other module that does."""

    def __init__(self, judge: Judge, classes: int) -> None:
        self.model, self.modules = copy_of(judge.model)
        self.random, self.batch = judge.random, judge.batch
        # A last output may stand for a rejection, and two classes may share one output.
        self.widths = (classes, *[classes + 1] * judge.rejects, *[1] * (classes == 2))
        self.calls: dict[int, list[Tensor]] = {}
        for number, module in enumerate(self.modules):
            vars(module)["forward"] = partial(self._note, number, module.forward)  # a hook would miss `.forward(x)`

    def choices(self, points: Tensor, rng: torch.Generator) -> list[Features]:
        """What a readout could be fitted to, likeliest first, each as (draws, points, views, images, features).

        An ensemble has several last layers, but an earlier layer may also have their width by chance. A model may
        show a layer several views of an image: a purifier is decided by its last or its first, and flips by all.
        """
        batches = (x for draw in points for x in draw.flatten(0, 1).split(self.batch))
        passes = [each for x in batches for each in self._run(x, rng)]
        layers = {
            number: _joined([each[number] for each in passes]).unflatten(0, points.shape[:3]).transpose(2, 3)
            for number in self._last_layers([number for number in passes[0] if all(number in each for each in passes)])
        }
        layers = {number: each for number, each in layers.items() if self._is_linear(number) or not _are_votes(each)}
        views = [slice(-1, None)]
        if any((each != each[:, :, :1]).any() for each in layers.values()):
            views += [slice(1), *[slice(None)] * (not self.random)]
        groups = dict.fromkeys([tuple(layers), tuple(layers)[-1:]] if layers else [])
        return [{number: layers[number][:, :, view] for number in group} for group in groups for view in views]

    def _is_linear(self, number: int) -> bool:
        return isinstance(self.modules[number], nn.Linear)

    def _last_layers(self, numbers: list[int]) -> list[int]:
        """Of the modules that give logits: the linear layers, or else those with no other inside."""
        inside = {number: set(self.modules[number].modules()) for number in numbers}
        innermost = [one for one in numbers if sum(self.modules[other] in inside[one] for other in numbers) == 1]
        return list(filter(self._is_linear, numbers)) or innermost

    def _note(self, number: int, forward: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
        output, is_linear = forward(*inputs, **named), self._is_linear(number)
        if isinstance(output, Tensor) and (is_linear or output.ndim == 2) and output.shape[-1] in self.widths:
            features = [*inputs, *named.values()][0] if is_linear else output
            rows = features.detach().float().reshape(-1, features.shape[-1]).clone()
            self.calls[number] = [*self.calls.pop(number, [])[: _MOST_VIEWS - 1], rows]
        return output

    def _run(self, x: Tensor, rng: torch.Generator) -> Iterator[Features]:
        """As (images, views, features)."""
        self.calls = {}
        self.model.logits(x.clone(), rng)
        if all(len(rows) == len(x) for calls in self.calls.values() for rows in calls):
            yield {number: torch.stack(calls, 1) for number, calls in self.calls.items()}
        elif len(x) == 1:  # the rows are views of the image, or noisy copies
            yield {
                number: torch.cat([rows.mean(0, True) if self.random else rows[:_MOST_VIEWS] for rows in calls])[None]
                for number, calls in self.calls.items()
            }
        else:  # only an image that runs alone shows which rows are its own
            for image in x.split(1):
                yield from self._run(image, rng)


def _joined(parts: list[Tensor]) -> Tensor:
    """Where a pass had fewer views, as when a purifier stops early, its last is repeated."""
    views = torch.arange(max(part.shape[1] for part in parts))
    return torch.cat([part[:, views.clamp_max(part.shape[1] - 1)] for part in parts])


def _are_votes(outputs: Tensor) -> bool:
    """Or probabilities. A readout behind those would change what the attack has to get through."""
    sums = outputs.sum(-1)
    return bool((outputs >= 0).all() and sums.max() - sums.min() <= 1e-3 * sums.max())
