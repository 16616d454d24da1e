"""The thesis's pattern on real CIFAR-10, with a network small enough for a test."""

import pytest

import bench

REGISTRY = """
matrices:
  pattern:
    dataset: cifar10
    recipe: quick
    defenses: [standard, shf-4]
    threats: {white-box: [pgd-20], stolen-weights: [pgd-20, auto]}
    samples: 250
    overrides: {quick: {epochs: 1}, auto: {defenses: [shf-4], steps: 20, classes: 2}}
"""


@pytest.mark.full
def test_a_keyed_model_resists_a_wrong_key_and_falls_to_a_learned_one(cifar10_folder, tmp_path):
    (tmp_path / "registry.yaml").write_text(REGISTRY)
    table = bench.run("pattern", registry=tmp_path / "registry.yaml", out=tmp_path, data=cifar10_folder, quiet=True)
    assert table["clean_acc"].min() > 40
    asr = table.set_index(["defense", "threat", "attack"])["asr"]
    assert asr["standard", "white-box", "pgd-20"] > 80
    assert asr["shf-4", "white-box", "pgd-20"] > 80
    assert asr["shf-4", "stolen-weights", "pgd-20"] < 40
    assert asr["shf-4", "stolen-weights", "auto"] > 70
