"""Models as other people write them. Each must give the number of the plain linear model inside it."""

import copy
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import bench
from bench.attacks import Perturb
from bench.attacks.auto import Auto
from bench.attacks.core.traits import probe
from bench.attacks.gradient.pgd import PGD
from bench.defenses import Defense
from bench.defenses.core.model import Classifier
from bench.defenses.core.network import Network
from bench.defenses.core.recipe import Recipe
from bench.defenses.core.training import Training
from bench.defenses.feature_map import FeatureMap
from bench.defenses.standard import Standard
from bench.models.modules import find_interface
from tests.bench.known_model import (
    EPS,
    KNOWN,
    LOGITS,
    REACH,
    SHAPE,
    Around,
    Optional,
    Tied,
    X,
    Y,
    assert_known,
    flipping,
    linear,
    routed,
    worst,
)
from tests.support import exported, new_model

pytestmark = pytest.mark.usefixtures("with_bfloat16")


def overwriting(net, x):
    logits = (net(x) / 10).tanh()
    logits *= 10
    return logits


def purifying(net, x):
    with torch.enable_grad():
        change = torch.zeros_like(x, requires_grad=True)
        (gradient,) = torch.autograd.grad(net(x + change).logsumexp(1).sum(), change)
    return net(x + 1e-5 * gradient.sign())


def masked(value):
    return lambda net, x: torch.cat([net(x), torch.full((len(x), 1), value)], 1)


FORMS = {
    "logits first": lambda net, x: (net(x), x.flatten(1)),
    "logits last": lambda net, x: [x, x.flatten(1), net(x)],
    "with softmax": lambda net, x: (net(x).softmax(1), net(x)),
    "dict": lambda net, x: {"features": x.flatten(1), "out": net(x)},
    "Hugging Face": lambda net, x: OrderedDict(loss=None, logits=net(x), hidden_states=(x, -net(x))),
    "named tuple": lambda net, x: namedtuple("Outputs", "aux logits")(-net(x), net(x)),
    "object": lambda net, x: SimpleNamespace(logits=net(x)),
    "map of 1 x 1": lambda net, x: net(x)[:, :, None, None],
    "one logit": lambda net, x: net(x).diff(),
    "one flat logit": lambda net, x: net(x).diff().squeeze(),
    "one probability": lambda net, x: net(x).diff().div(4).sigmoid(),
    "masked with -inf": masked(-torch.inf),
    "masked with -1e9": masked(-1e9),
    "checkpoint": lambda net, x: checkpoint(net, x, use_reentrant=False),
    "reentrant checkpoint": lambda net, x: checkpoint(net, x, use_reentrant=True),
    "inference_mode": torch.inference_mode()(lambda net, x: net(x)),
    "no_grad": torch.no_grad()(lambda net, x: net(x)),
    "overwrites an activation": overwriting,
    "purifies": purifying,
    "squeezes": lambda net, x: net(x[..., None].squeeze()[:, :, :, :]),
    "one image at a time": lambda net, x: net(x.reshape(1, -1)),
    "assigns by mask": routed,
    "reads NumPy": lambda net, x: net(x) + 0 * float(net(x).detach().numpy().mean()),
    "views": lambda net, x: net(x.view(len(x), -1)),
    "large offset": lambda net, x: net(x) + net[1](0 * x.flatten(1)).mul(0).add(3000),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("form", FORMS)
def test_a_form_of_forward(form):
    assert_known(Around(FORMS[form]))


@pytest.mark.parametrize("form", ["masked with -inf", "masked with -1e9", "squeezes", "inference_mode", "purifies"])
def test_a_form_of_forward_under_auto(form):
    assert assert_known(Around(FORMS[form]), Auto(steps=10, queries=2))["flags"] == ""


class Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.kept = linear(), {}
        self.net[0].register_forward_hook(lambda module, inputs, output: self.kept.update(features=output))

    def forward(self, x):
        self.net[0](x)
        return self.net[1](self.kept["features"])


class Accumulating(nn.Module):
    """Like a spiking network, it resets its state and then sums over time."""

    def __init__(self):
        super().__init__()
        self.net, self.total, self.last = linear(), torch.zeros(256, 2), torch.zeros(1)

    def forward(self, x):
        self.total.zero_()
        self.last = 0
        for _ in range(2):
            self.total[: len(x)] += self.net(x) / 2
        return self.total[: len(x)].clone()


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [*flipping(), nn.Dropout(), linear()]

    def forward(self, x):
        return nn.Sequential(*self.layers)(x)


class TwoNames(nn.Module):
    def __init__(self):
        super().__init__()
        convolution, self.norm = flipping()
        self.body = nn.Sequential(convolution, self.norm, linear())
        self.register_buffer("video", torch.zeros(1, 1, 2, 2, 2))

    def forward(self, x):
        return self.body(x)


def enclosing():
    inner = nn.Sequential(*flipping(), linear())
    return Around(lambda net, x: inner(x))


def hooked_by_keyword():
    model = Hooked()
    model.net[0]._forward_hooks.clear()
    model.net[0].register_forward_hook(lambda *values, kept=model.kept: kept.update(features=values[2]))
    return model


MODELS = {
    "exported": lambda: exported(nn.Sequential(*flipping(), linear()), X.shape[1:]),
    "hook with a keyword": hooked_by_keyword,
    "exported part": lambda: nn.Sequential(*flipping(), exported(linear(), X.shape[1:])),
    "hook": Hooked,
    "state": Accumulating,
    "plain list": Listed,
    "closure": enclosing,
    "norm under two names": TwoNames,
    "optional argument": Optional,
    "tied weights": Tied,
}


@pytest.mark.parametrize("name", MODELS)
def test_a_form_of_module(name):
    assert_known(MODELS[name]())


def test_a_keyed_stage_between_a_convolution_and_its_norm():
    convolution, norm = flipping()
    convolution.weight.data[0] *= -1
    norm.weight.data[0] *= -1
    model = nn.Sequential(OrderedDict(stem=convolution, norm=norm, head=linear()))
    rows = [worst(model, eps=0.1, defense=FeatureMap(), float32=plain) for plain in (False, True)]
    assert rows[0]["robust_acc"] == rows[1]["robust_acc"] < rows[0]["clean_acc"]


@pytest.mark.parametrize("layers", ["all", "last"])
def test_training_leaves_fixed_weights_alone(train_data, layers):
    body = nn.Sequential(nn.Conv2d(1, 4, 8, 8), nn.Flatten(), nn.Linear(64, 10))
    body[0].weight.requires_grad_(False)
    body.count = nn.Parameter(torch.zeros(1, dtype=torch.long), requires_grad=False)
    before = copy.deepcopy(body.state_dict())
    recipe = Recipe(epochs=1, lr=0.01, layers=layers)
    Training(Classifier(Standard(), Network(body)), train_data, recipe, seed=0).run()
    changed = {name for name, weight in body.state_dict().items() if not weight.equal(before[name])}
    assert changed == {"2.weight", "2.bias", *["0.bias"] * (layers == "all")}


def test_outputs_that_only_training_mode_has():
    model = Around(lambda net, x: (x.flatten(1), net(x), -net(x)) if net.training else net(x))
    network = Network(model).freeze()
    network.interface = find_interface(network, SHAPE, 2)
    torch.testing.assert_close(network.train()(X), LOGITS)


def test_auto_follows_up_where_gradients_mislead_on_a_few_images():
    hidden = (LOGITS.diff().abs() / REACH - 0.85).abs()[:, 0].argsort()[:2]  # within reach, but only just

    def misleading(net, x):
        is_hidden = (x[:, None] - X[hidden]).abs().amax((2, 3, 4)).amin(1, keepdim=True) < 0.1
        return torch.where(is_hidden, 2 * net(x).detach() - net(x), net(x))

    assert_known(Around(misleading), Auto(steps=10, queries=600))


@pytest.mark.parametrize("noise", [0, 0.02])
@pytest.mark.parametrize("mixing", [lambda x: x - x.mean(0) + 0.5, lambda x: (x - x.min()) / (x.max() - x.min())])
def test_a_model_that_mixes_its_batch_is_flagged_and_unranked(mixing, noise):
    model = Around(lambda net, x: net(mixing(x) + noise * torch.randn(x.shape)))
    row = worst(model, Auto(steps=1, queries=1, draws=1))
    assert "batch-dependent" in row["flags"] and not row["ranked"]


def test_draws_that_depend_on_the_batch_do_not_make_a_model_batch_dependent(batch):
    class Shot(Defense):
        def transform(self, x, key, rng):
            return torch.poisson(50 * x, rng) / 50 + 0.1 * torch.randn(x.shape, generator=rng)

    assert not probe(new_model(Shot()), batch[0][:8]).batch_dependent


class Broken(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise RuntimeError("a slip in backward")


def test_an_error_in_the_backward_pass_is_reported_unless_an_attack_brings_its_own():
    model = Around(lambda net, x: Broken.apply(net(x)))
    table = bench.evaluate(model, X, Y, attacks=PGD(steps=2), eps=1e-4)
    assert "a slip in backward" in " ".join(table["reason"]) and not table["ranked"].any()
    assert worst(model, Auto(steps=20, queries=2))["robust_acc"] == pytest.approx(KNOWN)


@dataclass(frozen=True)
class Denoising(Defense):
    layers: nn.Module

    def transform(self, x, key, rng):
        return self.layers(x)


def test_the_callers_modules_stay_as_they_were():
    model, defense = Listed(), Denoising(nn.Sequential(*flipping()))
    before = copy.deepcopy([model.layers[1].state_dict(), defense.layers.state_dict()])
    assert_known(model, defense=defense)
    torch.testing.assert_close([model.layers[1].state_dict(), defense.layers.state_dict()], before)
    assert all(layer.training for layer in (*model.layers, defense.layers))


NORM = nn.BatchNorm2d(3)


def test_a_global_layer_in_training_mode_is_refused_before_it_changes():
    with pytest.raises(bench.InputError, match="BatchNorm2d in training mode"):
        worst(Around(lambda net, x: net(NORM(x))))
    assert not NORM.num_batches_tracked


def test_two_heads_are_refused_as_ambiguous():
    with pytest.raises(bench.InputError, match=r"several outputs that could be its logits \(0, 1\); wrap"):
        worst(Around(lambda net, x: (net(x), -net(x))))


def test_attacks_that_differ_in_a_modules_weights_alone():
    @dataclass(frozen=True)
    class Transfer(Perturb):
        surrogate: nn.Module

        def perturb(self, view, x, y, ball, rng):
            weight = self.surrogate[1].weight.detach()
            return ball.project(x, x + (weight[1 - y] - weight[y]).sign().view(x.shape))

    Transfer.__module__, reverse = "__main__", linear()
    reverse[1].weight.data *= -1
    attacks = {"true": Transfer(linear()), "reverse": Transfer(reverse)}
    table = bench.evaluate(linear(), X, Y, attacks=attacks, eps=EPS / 3)
    assert list(table["robust_acc"][:2]) == pytest.approx([KNOWN, 100])
