"""The shipped matrices: they cover what the thesis published, and they run."""

import numpy as np
import pytest
from click.testing import CliRunner

import bench
from bench.cli import main
from bench.config.fields import field_names
from bench.config.matrix import open_registry, resolve
from tests.bench.report.lab import published_cells

REGISTRY = open_registry(None)
THESIS = [name for name in REGISTRY.sections["matrices"] if name.startswith("thesis-")]
SHORT = {
    **{"steps": 2, "searches": 1, "queries": 4, "count": 2, "draws": 2, "epochs": 1, "max_evaluations": 3},
    **{"classes": 1, "recovery_steps": 2},
}
TINY = """
datasets: {tiny: {use: npz, path: tiny.npz}}
protocols: {tiny: {version: 1, dataset: tiny, samples: 4, threat: stolen-weights, effort: 0.001}}
recipes: {tiny: {network: ./thin.py:make, epochs: 1, batch_size: 8}}
"""
THIN = """
# So narrow that it also meets the oneDNN fault that `Network.prefer_channels_last` steps around.
from bench.defenses.core.architectures import _resnet, projected_shortcut

def make(shape, classes):
    return _resnet(shape, classes, (2, 2, 2, 2), 1, projected_shortcut)
"""


def test_every_published_cell_has_a_job():
    planned = set()
    for study in (resolve(REGISTRY, name) for name in THESIS):
        for subject in study.models:
            attacks = [(trial.threat_name, trial.name) for trial in study.attacks if trial.covers(subject)]
            planned |= {(study.dataset, subject.name, *attack) for attack in [("", ""), *attacks] if attacks}
    published = {cell[1:5] for cell in published_cells()}
    assert len(published) > 200
    assert published - planned == set()


@pytest.mark.parametrize("name", REGISTRY.sections["matrices"])
def test_every_name_in_a_shipped_matrix_resolves(name):
    study = resolve(REGISTRY, name)
    assert all(any(trial.covers(subject) for trial in study.attacks) for subject in study.models)


def scaled_down(study):
    """The --set options that shrink a matrix to seconds."""
    settings = {"matrix.dataset": "tiny", "matrix.recipe": "tiny"}
    settings |= {"matrix.protocol": "tiny"} if study.protocols else {}
    settings |= {f"{subject.entry}.recipe": "tiny" for subject in study.models}
    for trial in study.attacks:
        names = {name for step in trial.attack for name in field_names(step.cls)}
        settings |= {f"{trial.entry}.{name}": value for name, value in SHORT.items() if name in names}
        if "images" in trial.attack[0].entry and trial.name != trial.entry:
            settings[f"{trial.entry}.sweep"] = "{images: [8]}"
    return [part for path, value in settings.items() for part in ("--set", f"{path}={value}")]


@pytest.mark.full
@pytest.mark.parametrize("name", [*THESIS, "cifar10-cpu", "cifar10-gpu", "broken-defenses"])
def test_it_runs_when_scaled_down(name, tmp_path):
    side = 32 if name == "thesis-protection" else 16  # the largest block; recovering SRP's key costs side**4
    images, labels = np.random.default_rng(0).integers(256, size=(16, 3, side, side), dtype=np.uint8), np.arange(16) % 4
    np.savez(tmp_path / "tiny.npz", x_train=images, y_train=labels, x_test=images[:4], y_test=labels[:4])
    (tmp_path / "registry.yaml").write_text(TINY)
    (tmp_path / "thin.py").write_text(THIN)
    where = ["--registry", str(tmp_path / "registry.yaml"), "--out", str(tmp_path), "--device", "cpu", "--in-process"]
    result = CliRunner().invoke(
        main, ["run", "--matrix", name, "--samples", "4", *where, *scaled_down(resolve(REGISTRY, name))]
    )
    assert result.exit_code == 0, result.output[-3000:]
    table = bench.results(name, out=tmp_path)
    done = table[table["status"] == "done"]
    assert set(done["defense"]) == set(table["defense"])
    published = {cell[2:5] for cell in published_cells() if "[" not in cell[4]}
    skipped = table[table["status"] != "done"]
    assert published.isdisjoint(zip(skipped["defense"], skipped["threat"], skipped["attack"], strict=True))
