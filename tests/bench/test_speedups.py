"""Speed-ups, precisions and devices must not change the number of a user's model."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import bench
from bench.attacks.gradient.fmn import FMN
from bench.defenses import Defense
from bench.defenses.core import speedups
from bench.defenses.core.architectures import is_built_in, small
from bench.defenses.core.network import Network
from bench.defenses.core.recipe import Recipe
from bench.defenses.core.training import Training
from bench.defenses.standard import Standard
from tests.bench.known_model import SHAPE, Around, Tied, X, Y, assert_known, flipping, linear, routed, worst
from tests.support import new_model

pytestmark = pytest.mark.usefixtures("with_bfloat16")


def test_what_was_used_is_recorded_and_float32_uses_nothing():
    assert worst(nn.Sequential(*flipping(), linear()))["speedups"] == "bfloat16 channels-last folded-batch-norm"
    assert worst(Tied())["speedups"] == "bfloat16 channels-last"
    assert assert_known(Tied(), float32=True)["speedups"] == ""
    assert not speedups.is_plain_float32()


def test_a_network_of_ours_inside_the_model_runs_in_the_precision_that_is_recorded():
    precisions = set()

    def watching(net, x):
        precisions.add(torch.is_autocast_enabled("cpu"))
        return net(x)

    assert "bfloat16" in worst(Network(Around(watching)))["speedups"]
    assert precisions == {False, True}


def test_a_speed_up_that_fails_late_is_dropped():
    calls = []

    def fails_late(net, x):
        calls.append(torch.is_autocast_enabled("cpu"))
        return routed(net, x) if sum(calls) > 4 else net(x)

    assert_known(Around(fails_late))
    assert sum(calls) > 4


def test_training_goes_on_in_float32_where_bfloat16_raises(train_data):
    class Fussy(nn.Sequential):
        def forward(self, x):
            logits = super().forward(x)
            self.seen = logits.detach().numpy() if self.training else None
            return logits

    model = new_model(Standard(), architecture=lambda *_: Fussy(nn.Conv2d(1, 10, 32), nn.Flatten()))
    training = Training(model.members[0], train_data, Recipe(epochs=2, lr=0.01, crop_padding=0), seed=0)
    training.run()
    assert training.curve[-1]["loss"] < 1.2


def test_a_users_layer_or_hook_keeps_a_built_in_network_out_of_cuda_graphs():
    plain, extended, hooked = (small(SHAPE, 2) for _ in range(3))
    extended.stem.append(Around(None))
    hooked.stem.register_forward_hook(print)
    assert [is_built_in(each) for each in (plain, extended, hooked, nn.Sequential())] == [True, False, False, False]


def test_wins_are_confirmed_in_float32_on_a_gpu_with_tf32(monkeypatch):
    """TF32 is emulated: a product's inputs keep 10 bits whenever torch's setting allows it."""

    def rounded(values):
        if torch.backends.cuda.matmul.fp32_precision != "tf32":
            return values
        bits = values.detach().contiguous().view(torch.int32)
        return values + (((bits + 0x1000) & -0x2000).view(torch.float32) - values.detach())

    class Bypassing(Defense):
        def logits(self, network, x, key, rng):
            layer = network.body[1]
            return functional.linear(rounded(x.flatten(1)), rounded(layer.weight), layer.bias)

    monkeypatch.setattr(speedups, "has_tf32", lambda device: True)
    torch.set_float32_matmul_precision("high")
    try:
        table = bench.evaluate(linear(), X, Y, attacks=FMN(steps=30), eps=0.2, defense=Bypassing(), device="cpu")
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert "tf32" in table["speedups"][0] and table["robust_acc"][0] == 0


def test_torchs_newer_precision_settings_are_obeyed_afterwards():
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    try:
        assert_known(linear())
        assert (torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.rnn.fp32_precision) == ("ieee", "tf32")
    finally:
        torch.backends.cudnn.allow_tf32 = True


@pytest.mark.parametrize(("capability", "usable"), [((6, 1), False), ((8, 9), True), ((12, 0), False)])
def test_a_gpu_that_torch_has_no_code_for(capability, usable, monkeypatch):
    from bench.runner.executors.executor import parse_devices

    answers = {"is_available": True, "device_count": 1, "get_device_capability": capability}
    answers |= {"get_arch_list": ["sm_75", "sm_86", "sm_90"], "get_device_name": "GTX"}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    if usable:
        assert parse_devices(None)[0].type == "cuda"
        return
    with pytest.raises(bench.InputError, match="has no code for the GTX"):
        parse_devices("cuda")
    with pytest.warns(UserWarning, match="using the CPU"):
        assert parse_devices(None)[0].type == "cpu"
