import argparse
import collections
import copy
import dataclasses
import enum
import functools
import pathlib
import types
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from bench.errors import InputError
from bench.models.checkpoint_files import load_weights


def network(classes=2):
    return nn.Sequential(nn.Conv2d(1, 3, 2), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(3, classes))


def prefixed(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


WEIGHTS = {name: value + 1 for name, value in network().state_dict().items()}
OTHER = {name: value + 1 for name, value in WEIGHTS.items()}
TRAINING_STATE = {
    "epoch": 3,
    "args": argparse.Namespace(lr=0.1),
    "best": np.float64(0.9),
    "losses": np.arange(3.0),
    "rng": torch.get_rng_state(),
    "optimizer": {"state": {0: {"momentum_buffer": torch.ones(3)}}, "param_groups": [{"lr": 0.1}]},
}


class Config(dict):
    pass


@dataclasses.dataclass
class Node:
    parent: object


Mode = enum.Enum("Mode", "TRAIN")
TREE = Node(None)
TREE.parent = Config(child=TREE)  # as in OmegaConf, whose nodes know their parents
MORE_OBJECTS = {
    "tree": TREE,
    "recent": collections.deque([1.0, 2.0], maxlen=5),
    "by_mode": {Mode.TRAIN: {1, 2}},
    "schedule": functools.partial(max, 1),
    "method": nn.ReLU().forward,
    "others": [torch.device("cpu"), torch.float16, b"\xff", range(3), nn.Parameter(torch.ones(1))],
    "version": torch.__version__,
    "out": pathlib.Path("runs"),
    "config": types.SimpleNamespace(depth=3),
    "history": collections.defaultdict(list, loss=[1.0]),
    "criterion": nn.CrossEntropyLoss(),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.pt"


def assert_loads(path, expected=WEIGHTS, entry=None):
    module = network()
    load_weights(module, path, entry)
    torch.testing.assert_close(module.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "_orig_mod.module."])
@pytest.mark.parametrize(
    "write",
    [
        save_file,
        torch.save,
        lambda weights, path: torch.save({**weights, "epoch": 3}, path),
        lambda weights, path: torch.save({"state": {"net": weights}}, path),
        lambda weights, path: torch.save({"state_dict": weights, **TRAINING_STATE, **MORE_OBJECTS}, path),
        lambda weights, path: torch.save((weights, TRAINING_STATE), path),
        lambda weights, path: torch.save(Config(net=Config(weights)), path),
    ],
)
def test_weights_load_as_people_save_them(write, prefix, path):
    write(prefixed(prefix, WEIGHTS), path)
    assert_loads(path)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_every_pickle_protocol_loads_beside_any_object(protocol, zipped, path):
    content = {"net": WEIGHTS | {"3.bias": nn.Parameter(WEIGHTS["3.bias"])}, **TRAINING_STATE, **MORE_OBJECTS}
    torch.save(content, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_loads(path)


def test_torchscript_is_named(path):
    torch.save(network().state_dict(), path)
    with zipfile.ZipFile(path, "a") as archive:  # torch knows such an archive by this member
        archive.writestr(f"{path.stem}/constants.pkl", b"")
    with pytest.raises(InputError, match="TorchScript archive"):
        load_weights(network(), path)


def test_a_wrapped_network_takes_plain_weights(path):
    torch.save(WEIGHTS, path)
    wrapped = nn.ModuleDict({"module": network()})
    load_weights(wrapped, path)
    torch.testing.assert_close(wrapped.module.state_dict(), WEIGHTS)


def test_old_files_need_no_batch_counter(path):
    torch.save({name: value for name, value in WEIGHTS.items() if "tracked" not in name}, path)
    assert_loads(path, WEIGHTS | {"1.num_batches_tracked": torch.tensor(0)})


@pytest.mark.parametrize(
    ("content", "first", "second"),
    [
        ({"model": WEIGHTS, "ema": prefixed("module.", OTHER)}, "model", "ema"),
        ({"state_dict": prefixed("net.", WEIGHTS) | prefixed("ema.", OTHER)}, "state_dict.net", "state_dict.ema"),
    ],
)
def test_several_sets_of_weights_need_an_entry(content, first, second, path):
    torch.save(content, path)
    with pytest.raises(InputError, match=f"`entry` to .*'{first}'.*'{second}'"):
        load_weights(network(), path)
    with pytest.raises(InputError, match="no weights under 'teacher'"):
        load_weights(network(), path, "teacher")
    assert_loads(path, WEIGHTS, first)
    assert_loads(path, OTHER, second)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ({name: WEIGHTS[name] for name in WEIGHTS if "running" not in name}, "file: 1.running_mean, 1.running_var"),
        (WEIGHTS | {"mean": torch.ones(3)}, "not in the network: mean"),
        (WEIGHTS | prefixed("module.", OTHER), "not in the network: module.0.weight"),
        (network(5).state_dict(), r"3.weight \(\(5, 3\) in the file, \(2, 3\) in the network\)"),
        ({"model": nn.Linear(2, 2).state_dict()}, "not in the network: weight, bias"),
        (prefixed("body.", WEIGHTS) | {"mean": torch.ones(3)}, "such as a normalisation, set `entry` to 'body'"),
        (WEIGHTS | {"3.bias": torch.full((2,), torch.nan)}, "NaN in 3.bias"),
        (network(), r"whole pickled model.*state_dict\(\)"),
        ({"model": network(), "epoch": 3}, r"whole pickled model.*state_dict\(\)"),
    ],
)
def test_a_refusal_gives_the_reason_and_changes_nothing(content, reason, path):
    torch.save(content, path)
    module = network()
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(InputError, match=f"(?s)weights.pt: .*{reason}"):
        load_weights(module, path)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("write", [save_file, torch.save])
@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-30]), "cut short"),
        (lambda path: path.write_bytes(b""), "cut short"),
        (lambda path: path.write_text("\n<!DOCTYPE html><title>Sign in</title>"), "web page"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: path.unlink(), "No such file"),
    ],
)
def test_files_that_are_not_weights_get_a_plain_message(write, damage, reason, path):
    write(WEIGHTS, path)
    damage(path)
    with pytest.raises(InputError, match=reason):
        load_weights(network(), path)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 5])
def test_pickled_calls_are_not_made(protocol, zipped, path, capsys):
    class Printing:
        def __reduce__(self):
            return print, ("ran",)

    torch.save(
        {"model": WEIGHTS, "note": Printing()}, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped
    )
    assert_loads(path)
    assert not capsys.readouterr().out
