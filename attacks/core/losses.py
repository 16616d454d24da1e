"""Per-image losses. An attack raises its loss."""

from collections.abc import Callable

import torch
from torch import Tensor

Loss = Callable[..., Tensor]  # (logits, *tensors with a row per image) -> one value per image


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
