"""The ways in which a user's module says that it rejects an image, each turned into one more logit."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from bench.config.models import Rejects, Threshold
from bench.defenses.core.interface import _named_tensors
from bench.defenses.core.rejection import reject


def with_reject_column(module: nn.Module, rejects: Rejects | None) -> nn.Module:
    """Alters the module, with a hook, so that the names of its weights stay as they are."""
    if rejects not in (None, "never", "last-logit"):
        module.register_forward_hook(_AddColumn(rejects))
    return module


def extra_columns(rejects: Rejects | None) -> int:
    return int(rejects not in (None, "never"))


@dataclass(frozen=True)
class _AddColumn:
    rejects: Rejects

    def __call__(self, module: nn.Module, inputs: tuple[Any, ...], result: Any) -> dict[str, Tensor]:
        """Every output that may be the logits gets the column. The module's `Interface` knows which one is."""
        count, outputs = len(inputs[0]), dict(_named_tensors(result))
        rows = {
            name: values.reshape(count, -1)
            for name, values in outputs.items()
            if values.is_floating_point() and values.numel() > count and (count == 1 or len(values) == count)
        }
        if self.rejects == "blank":
            return {name: _rejecting_blanks(values) for name, values in rows.items()}
        rule = self.rejects if isinstance(self.rejects, Threshold) else Threshold(above=0.5)
        scores = {name: values for name, values in outputs.items() if values.numel() == count}
        flags = {name: values for name, values in scores.items() if values.dtype == torch.bool}
        floats = {name: values for name, values in scores.items() if values.is_floating_point()}
        fitting = (flags if self.rejects == "flag" else floats) or scores
        names = [str(rule.output)] if rule.output is not None else list(fitting)
        if len(names) != 1 or names[0] not in scores:
            raise ValueError(
                f"`rejects` needs one output with a value per image, and there are {', '.join(scores) or 'none'}; "
                "name one of several as in {above: 0.5, output: NAME}"
            )
        score = scores[names[0]]
        if self.rejects == "flag" and not ((score == 0) | (score == 1)).all():
            raise ValueError("`rejects: flag` needs values of 0 or 1; for a score, write {above: ...} or {below: ...}")
        return {name: reject(values, score, above=rule.above, below=rule.below) for name, values in rows.items()}


def is_blank(logits: Tensor) -> Tensor:
    """The rows that favour no class."""
    return logits.isnan().all(-1) | (logits.amax(-1) == logits.amin(-1))


def _rejecting_blanks(logits: Tensor) -> Tensor:
    blank = is_blank(logits)
    return reject(logits.masked_fill(blank[:, None], 0), blank)


@contextmanager
def refusing_undeclared_flag(body: nn.Module, rejects: Rejects | None) -> Iterator[None]:
    """A boolean beside the logits may mark the rejected images or the accepted ones, and only its author knows."""
    flags: list[str] = []

    def note(module: nn.Module, inputs: tuple[Any, ...], result: Any) -> None:
        if module is body and rejects is None:
            outputs = _named_tensors(result)
            flags.extend(name for name, each in outputs if each.dtype == torch.bool and each.numel() == len(inputs[0]))

    with register_module_forward_hook(note):
        yield
    if flags:
        raise ValueError(
            f"returns a boolean per image (output {flags[0]}); set `rejects` to 'flag' if it marks the rejected "
            "images, to {below: 0.5} if it marks the accepted ones, or else to 'never'"
        )
