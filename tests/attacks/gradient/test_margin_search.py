"""Which classes get the restarts."""

import pytest
import torch

from bench import Threat
from bench.attacks.gradient.margin_search import MarginSearch
from tests.attacks.rigs import SHAPE, generator, view_for
from tests.support import linear_model


@pytest.mark.parametrize(("second", "classes_tried"), [(-1.1, 2), (-2.0, 1)])
def test_a_class_that_is_far_behind_gets_no_restarts(second, classes_tried):
    model, layer = linear_model(SHAPE, 4)
    x, y = torch.full((1, *SHAPE), 0.5), torch.tensor([0])
    layer.bias += torch.tensor([0.0, -1.0, second, -5.0]) - layer(x.flatten(1))[0]
    threat, attack = Threat(knows=("weights",), eps=1e-6), MarginSearch(steps=4, restarts=5)
    view = view_for(attack, model, x, threat)
    attack.perturb(view, x, y, threat.ball, generator())
    heats = 3 * 3  # three steps for each wrong class
    assert view.notes.gradient_passes == heats + classes_tried * 5 * 4
