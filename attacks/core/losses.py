"""Per-image losses. An attack raises its loss."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

Loss = Callable[..., Tensor]  # (logits, *tensors with a row per image) -> one value per image
LossName = Literal["ce", "dlr", "margin"]
_TIE = 1e-12  # keeps tied logits from dividing by zero


def pick(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.gather(1, labels[:, None])[:, 0]


def others(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.scatter(1, labels[:, None], -torch.inf)


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The label's logit less the best other one. Below zero, the image is misclassified."""
    return pick(logits, labels) - others(logits, labels).amax(1)


def margin_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return -margin(logits, labels)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy, written so that its gradient stays right for a confident model.

    The usual form computes p - 1 for the label, which is 0 in float32 once the margin passes 17.
    """
    return torch.nn.functional.softplus(others(logits, labels).logsumexp(1) - pick(logits, labels))


def spread(logits: Tensor) -> Tensor:
    return logits.amax(-1) - logits.amin(-1)


def dlr(logits: Tensor, labels: Tensor) -> Tensor:
    """The difference of logits ratio, which no scaling of the logits changes (Croce and Hein 2020). Needs 3 classes."""
    top = logits.topk(3).values
    return margin_loss(logits, labels) / (top[:, 0] - top[:, 2] + _TIE)


def targeted_dlr(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """The target's lead over the label, on a scale that stays apart from it at any rank. Needs 4 classes."""
    top = logits.topk(4).values
    return lead(logits, labels, targets) / (top[:, 0] - (top[:, 2] + top[:, 3]) / 2 + _TIE)


def lead(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    return pick(logits, targets) - pick(logits, labels)


def named_loss(name: LossName, targeted: bool) -> Loss:
    """A loss of logits and labels, which are the targets if `targeted`."""
    loss = {"ce": cross_entropy, "dlr": dlr, "margin": margin_loss}[name]
    if not targeted:
        return loss
    if name == "dlr":  # the negative of `dlr` is constant while the target ranks third
        return lambda logits, targets: targeted_dlr(logits, others(logits, targets).argmax(1), targets)
    return lambda logits, targets: -loss(logits, targets)
