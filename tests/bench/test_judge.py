"""What the judge makes of a random model that is nearly always wrong."""

import torch
from torch import nn

import bench
from bench.attacks.auto import Auto
from bench.defenses.core.model import Model
from bench.defenses.core.network import Network
from bench.runner.judge import Judge

IMAGES, EPS = 200, 0.1


class Noisy(nn.Module):
    """Right on about 3% of the draws at 0.5, and on none at the lower edge of the ball."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 2).requires_grad_(False)
        self.linear.weight[0], self.linear.weight[1] = 1 / 16, 0
        self.linear.bias[:] = torch.tensor([-0.5, 0.0])

    def forward(self, x):
        noise = (torch.rand(len(x), 1, 1, 1) - 0.97) * EPS / 2
        return 100 * self.linear((x + noise).flatten(1))


def test_an_image_that_is_seldom_right_is_still_attacked():
    x, y = torch.full((IMAGES, 1, 4, 4), 0.5), torch.zeros(IMAGES, dtype=torch.long)
    auto = Auto(steps=10, queries=10, draws=2)
    row = bench.evaluate(Noisy(), x, y, attacks={"auto": auto}, eps=EPS, device="cpu").set_index("attack").loc["auto"]
    assert 2 < row.clean_acc < 4
    assert row.robust_acc < 0.4  # twenty draws alone take half of the images for fooled, which leaves 1.6


def test_of_two_images_that_are_seldom_right_the_stronger_gets_the_lower_count():
    model = Model.build(bench.Defense(), [Network(Noisy())], (1, 4, 4), bytes(32))
    judge, y = Judge(model=model, random=True, batch=IMAGES, stream=(0,)), torch.zeros(IMAGES, dtype=torch.long)
    weaker, stronger = (  # right on 3% and on 2% of the same draws
        torch.tensor(judge.selection(torch.full((IMAGES, 1, 4, 4), value), y)[0]) for value in (0.5, 0.5 - EPS / 200)
    )
    seldom = (weaker > 0) & (weaker <= 1) & (stronger > 0)
    assert (stronger < weaker)[seldom].float().mean() > 0.2
