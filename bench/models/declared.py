"""Holding a model to the clean accuracy that its entry declares."""

import math
from collections.abc import Sequence

_SLACK = 1.0  # points: figures are rounded, and hardware and image decoders differ
_STANDARD_ERRORS = 3.3  # a model that is as declared fails one sample in a thousand


def missed_accuracy(declared: float, correct: Sequence[float], test_images: int) -> str | None:
    """Why these outcomes, of a fair sample of the test split, cannot come from a model of the declared accuracy."""
    count = len(correct)
    found = 100 * sum(correct) / count
    unseen = (test_images - count) / max(test_images - 1, 1)  # the whole split has no sampling error
    sampling = _STANDARD_ERRORS * math.sqrt(declared * (100 - declared) / count) + 100 / count
    tolerance = _SLACK + math.sqrt(unseen) * sampling
    if abs(found - declared) <= tolerance:
        return None
    return (
        f"clean accuracy is {found:.1f}% on {count} images, and `clean_acc` declares {declared:g}% "
        f"(give or take {tolerance:.1f}); check `normalize`, the order of the classes, the image size and the key"
    )
