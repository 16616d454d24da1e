"""What `baselines/` promises: its rows are current, so a user who merges it computes none of them again."""

from pathlib import Path

import pytest

from bench import results
from tests.bench.command import bench

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def merged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bench("merge", ROOT / "baselines")


def test_the_published_site_is_that_of_the_stored_results():
    bench("board", "--matrix", "cifar10-cpu", "--title", "Defenses on CIFAR-10")
    site = "reports/leaderboard/index.html"
    assert Path(site).read_bytes() == (ROOT / site).read_bytes(), "run baselines/publish.py"
    assert sum(path.stat().st_size for path in ROOT.glob("baselines/checkpoints/*")) <= 20e6


@pytest.mark.full
def test_no_baseline_is_trained_or_attacked_again(cifar10_folder):
    rows = results("cifar10-cpu")
    names = ", ".join(rows["defense"].unique())
    plan = bench("plan", "--matrix", "cifar10-entry", "--data", cifar10_folder, f"--set=matrix.defenses=[{names}]")
    on_site = rows.query("attack == 'auto' and threat in ('white-box', 'stolen-weights', 'cifar10-l2')")
    assert f"Cells: {len(on_site)} stored, 1 to run." in plan, plan  # bart in L2, which is not published
    assert "Training" not in plan, plan
