"""The anti-adversary layer and the noise-and-denoise purifier."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from bench.defenses import Classifier
from bench.defenses.anti_adversary import AntiAdversary
from bench.defenses.purifier import Purifier
from bench.defenses.standard import Standard
from tests.support import accuracy, linear_model, new_model


@torch.no_grad()
def test_the_anti_adversary_follows_the_cross_entropy_of_a_linear_model(rng):
    model, layer = linear_model((1, 4, 4), 3)
    x = torch.rand(20, 1, 4, 4, generator=rng)
    moved, labels = x.flatten(1), functional.one_hot(layer(x.flatten(1)).argmax(1), 3)
    for _ in range(2):
        moved = moved - 0.15 * ((layer(moved).softmax(1) - labels) @ layer.weight).sign()
    assert torch.allclose(Classifier(AntiAdversary(), model.members[0].network)(x, rng), layer(moved), atol=1e-6)


def test_the_anti_adversary_keeps_its_networks_labels_and_raises_their_confidence(trained, batch, rng):
    plain, (x, _) = trained(Standard()).members[0], batch
    before, after = plain(x, rng).softmax(1), Classifier(AntiAdversary(), plain.network)(x, rng).softmax(1)
    assert (before.argmax(1) == after.argmax(1)).float().mean() > 0.97
    assert after.amax(1).mean() > 0.97 > 0.9 > before.amax(1).mean()


def test_a_given_denoiser_meets_fresh_noise_at_each_step_and_adds_no_weights(rng):
    defense, x = Purifier(sigma=0.02, steps=4, denoiser=nn.Identity()), torch.full((8, 1, 32, 32), 0.5)
    network = new_model(defense).members[0].network
    assert float(defense.purify(network, x, rng).std()) == pytest.approx(0.02 * 4**0.5, rel=0.05)
    assert network.state_dict().keys() == new_model(Standard()).members[0].network.state_dict().keys()


@pytest.mark.full
@pytest.mark.parametrize("sigma, left", [(0.2, 0.5), (0.05, 0.9)])
def test_the_purifiers_own_denoiser_learns_to_remove_noise(sigma, left, trained, batch, rng):
    model, (x, y) = trained(Purifier(sigma=sigma, steps=1)), batch
    error = functional.mse_loss(model.defense.purify(model.members[0].network, x, rng), x)
    clipped = functional.mse_loss((x + sigma * torch.randn(x.shape, generator=rng)).clamp(0, 1), x)
    assert error < left * clipped and accuracy(model, x, y) > 60
