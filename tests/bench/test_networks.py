"""Networks that a registry names: published ones, timm's, and a user's own."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import bench
from bench.config.catalog import Registry
from bench.config.matrix import resolve
from bench.models import networks
from bench.models.loader import ModelLoader
from bench.workspace import Workspace
from tests.support import CPU, fashion

NETS = """
import torch

def make():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(1024, 10))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_study(defense, dataset="{use: fashion-sample}", recipe="{network: small}", attack="{use: fgsm}"):
    Path("registry.yaml").write_text(
        f"datasets: {{data: {dataset}}}\nrecipes: {{way: {recipe}}}\ndefenses: {{mine: {defense}}}\n"
        f"attacks: {{hit: {attack}}}\n"
        "matrices: {m: {dataset: data, recipe: way, defenses: [mine], threats: {white-box: [hit]}, samples: 100}}\n"
    )


def first_row(**options):
    row = bench.run("m", quiet=True, **options).iloc[0]
    assert row["status"] == "done", row["reason"]
    return row


def nearest_mean_classifier(mean=0.0, std=1.0):
    """Saves it, for inputs normalised so, and returns its accuracy on the whole test split."""
    x, y = fashion("train").take(0, 6000, CPU)
    centres = torch.stack([(x[y == label].flatten(1).mean(0) - mean) / std for label in range(10)])
    torch.save({"1.weight": centres / 50, "1.bias": -centres.square().sum(1) / 100}, "w.pt")
    Path("nets.py").write_text(NETS)
    x, y = fashion("test").take(0, 1000, CPU)
    return 100 * (torch.cdist((x.flatten(1) - mean) / std, centres).argmin(1) == y).float().mean().item()


def test_a_users_network_gets_the_declared_normalisation():
    known = nearest_mean_classifier(0.3, 0.2)
    entry = "use: standard, network: ./nets.py:make, checkpoint: w.pt"
    write_study(f"{{{entry}, normalize: {{mean: [0.3], std: [0.2]}}}}")
    assert first_row(samples=1000)["clean_acc"] == pytest.approx(known, abs=0.11)
    write_study(f"{{{entry}}}")
    assert first_row(samples=1000)["clean_acc"] < known - 10


@pytest.mark.parametrize("name", ["resnet34", "resnet50"])
def test_a_short_name_is_timms_network(name):
    study = resolve(Registry(), "quick", settings={"matrix.defenses": [name], "matrix.overrides": {}})
    spec = study.models[0].spec
    assert (spec.network.network, spec.origin.checkpoint) == (f"timm/{name}.a1_in1k", "pretrained")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("checkpoint: pretrained", "small has none"),
        ("network: resnet50, checkpoint: pretrained, pretrained: false", "contradicts"),
        ("network: resnet5O", "did you mean 'resnet50'"),
        ("network: ./nets.py:make, normalize: {mean: [0, 0, 0], std: [1, 1, 1]}", "3 channels, and the images have 1"),
        ("network: torch.nn:Flatten", "1024 outputs, and the data set has 10 classes"),
        ("network: builtins:object", "must return a torch.nn.Module"),
    ],
)
def test_a_network_that_cannot_be_meant_is_refused(keys, message):
    Path("nets.py").write_text(NETS)
    write_study(f"{{use: standard, {keys}}}")
    with pytest.raises(bench.InputError, match=message):
        bench.run("m", quiet=True)


def first_test_image(keys, data=""):
    Path("photos/0").mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (301, 457, 3), np.uint8)).save("photos/0/a.png")
    write_study(f"{{use: standard, {keys}}}", f"{{use: folder, path: photos, classes: 2, {data}}}")
    spec = resolve(Registry(Path("registry.yaml")), "m").models[0].spec
    return ModelLoader(Workspace.at(), CPU).dataset(spec).test.take(0, 1, CPU)[0][0]


@pytest.mark.parametrize(
    ("name", "data", "stated"),
    [
        ("resnet18.a1_in1k", "", {}),
        ("resnet18.tv_in1k", "", {}),
        ("vit_tiny_patch16_384", "", {}),
        ("convnext_tiny.fb_in22k_ft_in1k_384", "", {}),  # squashed, not cropped
        ("resnet18.a1_in1k", "size: 160", {"input_size": 160}),
        ("resnet18.a1_in1k", "size: 224, resize: 256", {"crop_pct": 0.875}),
        ("resnet18.a1_in1k", "interpolation: bilinear", {"interpolation": "bilinear"}),
    ],
)
def test_published_weights_see_what_timms_own_transform_gives(name, data, stated, monkeypatch):
    import timm

    config = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
    monkeypatch.setattr(networks, "_data_config", lambda _: config)  # which would download the weights
    found = first_test_image(f"network: timm/{name}, checkpoint: pretrained", data)
    transform = timm.data.create_transform(**config | stated, normalize=False)
    assert torch.equal((found * 255).round().byte(), transform(Image.open("photos/0/a.png")))


def test_a_network_that_is_trained_here_keeps_the_data_sets_preprocessing():
    assert first_test_image("network: timm/resnet18.a1_in1k").shape == (3, 301, 457)


def test_a_network_of_a_fixed_size_says_which():
    write_study("{use: standard, network: timm/vit_tiny_patch16_224, pretrained: false}")
    with pytest.raises(bench.InputError, match="takes only 224 x 224 images, not 32 x 32"):
        first_row()


@pytest.fixture
def photos():
    """Twenty ImageNet photos, named imagenet_NUMBER_LABEL.jpg, which foolbox carries among its files."""
    foolbox = find_spec("foolbox")
    source = os.environ.get("BENCH_PHOTOS") or (foolbox and Path(foolbox.origin).with_name("data"))
    if not source:
        pytest.skip("needs foolbox on the import path, or its data folder in BENCH_PHOTOS")
    return source


def sort_into_classes(source):
    for photo in Path(source).glob("imagenet_*"):
        destination = Path("photos", photo.stem.rpartition("_")[2])
        destination.mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, destination)


@pytest.mark.full
def test_the_published_resnet50_classifies_photos_and_pgd_breaks_it(photos):
    sort_into_classes(photos)
    write_study(
        "{use: standard, network: resnet50, checkpoint: pretrained}",
        "{use: folder, path: photos, size: 224, classes: imagenet}",
        attack="{use: pgd, steps: 10}",
    )
    settings = {"matrix.threats": {"white-box": ["noise", "hit"]}, "hit.samples": 4}
    noise, pgd, _ = bench.run("m", quiet=True, settings=settings).itertuples()
    assert noise.n == 20 and noise.clean_acc >= 85
    assert pgd.clean_acc >= 75 and pgd.robust_acc == 0


@pytest.mark.full
def test_a_published_network_is_fine_tuned_to_other_classes_and_never_scored_without():
    import timm

    noise = np.random.default_rng(0)
    for split, count in (("train", 16), ("test", 5)):
        for name, axis in (("columns", (1, 32, 3)), ("rows", (32, 1, 3))):
            Path("stripes", split, name).mkdir(parents=True)
            for number in range(count):
                pixels = np.broadcast_to(noise.integers(0, 256, axis, np.uint8), (32, 32, 3))
                Image.fromarray(pixels.copy()).save(f"stripes/{split}/{name}/{number}.png")
    data, network = "{use: folder, path: stripes, size: 64}", "network: timm/resnet18.a1_in1k"

    write_study(f"{{use: standard, {network}, checkpoint: pretrained}}", data)
    with pytest.raises(bench.InputError, match="has 1000 classes, and the data set has 2"):
        bench.run("m", quiet=True)

    recipe = f"{{{network}, epochs: 6, batch_size: 8, layers: last, lr: 0.05, crop_padding: 0}}"
    write_study("{use: standard}", data, recipe)
    assert first_row()["clean_acc"] >= 90
    (weights,) = map(load_file, Path("results/checkpoints").glob("*.safetensors"))
    assert torch.equal(weights["body.conv1.weight"], timm.create_model("resnet18.a1_in1k", True).conv1.weight)
    assert weights["mean"].flatten().tolist() == pytest.approx([0.485, 0.456, 0.406])


@pytest.mark.full
def test_a_study_with_one_entry_of_every_kind():
    nearest_mean_classifier()
    (x, y), (x_train, y_train) = fashion("test").take(0, 6, CPU), fashion("train").take(0, 64, CPU)
    np.savez("mine.npz", x_test=x, y_test=y, x_train=x_train, y_train=y_train)
    Path("bits.py").write_text(BITS)
    Path("registry.yaml").write_text(EVERY_KIND)
    # Less effort than the entries ask for, to be quick.
    settings = {"short.network": "small", "short.epochs": 1, "matrix.seeds": [0], "learned-key.steps": 2}
    settings |= {"deepfool.max_iter": 2, "auto.steps": 2, "auto.queries": 10, "auto.recovery_steps": 2}
    table = bench.run("study", quiet=True, settings=settings, defense=["shf[block=2]", "bits", "theirs"])
    assert set(table["defense"]) == {"shf[block=2]", "bits", "theirs"}
    unfinished = table[table["status"] != "done"]
    assert set(unfinished["status"]) == {"n/a"} and set(unfinished["attack"]) == {"learned-key"}
    assert set(unfinished["defense"]) == {"bits", "theirs"}


BITS = """
from dataclasses import dataclass
from bench.defenses import Defense

@dataclass(frozen=True)
class BitDepth(Defense):
    bits: int = 3

    def transform(self, x, key, rng):
        levels = 2**self.bits - 1
        return (x * levels).round() / levels
"""
EVERY_KIND = """
datasets:
  mine: {use: npz, path: ./mine.npz}
recipes:
  short: {network: resnet20, epochs: 4}
defenses:
  shf: {use: blockwise, transforms: [shf], sweep: {block: [2, 4, 8]}}
  bits: {use: ./bits.py:BitDepth, bits: 3}
  theirs: {use: standard, network: ./nets.py:make, checkpoint: ./w.pt}
threats:
  small: {knows: [weights, key], norm: linf, eps: 2/255}
attacks:
  pgd-20: {use: pgd, steps: 20}
  deepfool: {use: art, attack: DeepFool, max_iter: 50}
  learned-key: [{use: key-gradient}, {use: pgd, steps: 50}]
matrices:
  study:
    dataset: mine
    recipe: short
    defenses: [standard, shf, bits, theirs]
    threats:
      small: [pgd-20]
      l2: [deepfool]
      stolen-weights: [learned-key, auto]
    samples: 1000
    seeds: [0, 1, 2]
"""


def test_a_checkpoint_that_lacks_the_defenses_own_weights_is_refused():
    nearest_mean_classifier()
    write_study("{use: anti-piracy, network: ./nets.py:make, checkpoint: w.pt}")
    with pytest.raises(bench.InputError, match="would leave random"):
        first_row()


def test_an_exported_file_gives_the_numbers_of_its_module(tiny):
    tiny.save_weights(network := tiny.network().eval())
    tiny.bring(normalize="none")
    expected = tiny.rows().loc["pgd", ["clean_acc", "robust_acc"]].tolist()
    program = torch.export.export(network, (torch.rand(2, 3, 8, 8),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    torch.export.save(program, tiny.folder / "model.pt2")
    tiny.plugins("def load(): return torch.export.load(HERE / 'model.pt2').module()")
    tiny.defend("standard", network="./plugins.py:load", checkpoint="pretrained", normalize="none")
    assert tiny.rows().loc["pgd", ["clean_acc", "robust_acc"]].tolist() == expected
    tiny.defend("standard", network="./nets.py:make", checkpoint="./model.pt2")
    assert "torch.export.load" in tiny.cli().output
