"""Copying a model whose functions refer to it."""

from collections import deque, namedtuple
from functools import partial

import pytest
from torch import nn

from bench.defenses.core.modules import deep_copy

Pair = namedtuple("Pair", "function other")
PLACES = {
    "attribute": (lambda function: function, lambda kept: kept()),
    "list": (lambda function: [function], lambda kept: kept[0]()),
    "deque": (lambda function: deque([function]), lambda kept: kept[0]()),
    "tuple in a dict": (lambda function: {"a": ((function, 1),)}, lambda kept: kept["a"][0][0]()),
    "named tuple": (lambda function: Pair(function, 1), lambda kept: kept.function()),
    "partial": (partial, lambda kept: kept()),
    "argument of a partial": (lambda function: partial(lambda each: each(), function), lambda kept: kept()),
    "closure": (lambda function: lambda: function(), lambda kept: kept()),
    "default": (lambda function: lambda each=function: each(), lambda kept: kept()),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_function_in_the_copy_refers_to_the_copy(place):
    keep, call = PLACES[place]
    original = nn.Linear(1, 1)
    original.kept = keep(lambda: original)
    twin = deep_copy(original)
    assert call(twin.kept) is twin and call(original.kept) is original
