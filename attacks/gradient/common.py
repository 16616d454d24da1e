"""Bookkeeping that gradient attacks share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from bench.attacks.core.engine import Engine
from bench.attacks.core.losses import others
from bench.attacks.core.steps import Perturb
from bench.attacks.core.view import View


@dataclass
class Rows:
    """An attack's working tensors, each with one row per run in progress. Subclasses add theirs."""

    index: Tensor  # which of the attack's images each row belongs to

    def __len__(self) -> int:
        return len(self.index)

    def keep(self, rows: Tensor | slice) -> None:
        if not (isinstance(rows, slice) and rows == slice(None)):
            vars(self).update({name: values[rows] for name, values in vars(self).items()})


def goal(attack: Perturb, y: Tensor, view: View) -> Tensor:
    """The labels to reach if the attack is targeted, else those to miss."""
    targets = attack.targets(y, view.classes)
    return y if targets is None else targets


def require_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def target_batches(
    engine: Engine, x: Tensor, y: Tensor, classes: int, remaining: Callable[[], Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Positions of images, each with one of its `classes` likeliest wrong classes, likeliest first."""
    targets = others(engine.logits(x), y).topk(min(classes, engine.view.classes - 1)).indices
    for index, column in open_pairs(targets, engine.view.batch, remaining):
        yield index, targets[index, column]


def open_pairs(table: Tensor, size: int, remaining: Callable[[], Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches of the rows and columns of a table, column by column, for as long as `remaining` lists the row.

    Batches are full however few rows remain, so a row may be in one several times. A negative entry is skipped.
    """
    waiting = (table >= 0).T.nonzero()
    while len(waiting := waiting[torch.isin(waiting[:, 1], remaining())]):
        yield waiting[:size, 1], waiting[:size, 0]
        waiting = waiting[size:]
