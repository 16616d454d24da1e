"""`bench board --matrix`: the maintainer's own runs on the site."""

import shutil

import pytest

from tests.bench.board.submitter import PROTOCOL, board
from tests.bench.command import bench
from tests.bench.tiny import Tiny


@pytest.fixture
def lab(tmp_path, monkeypatch):
    lab = Tiny(tmp_path / "lab")
    monkeypatch.chdir(lab.folder)
    lab.add("protocols", small=PROTOCOL)
    lab.plan(protocol="small", defenses=["standard", "bit-depth"], chunk=60)
    return lab


def test_stored_rows_are_ranked_beside_a_submission(mine, lab):
    table = lab.run().set_index(["defense", "attack"])
    assert set(table["threat"]) == {"white-box"}, "the matrix's threat is the protocol's, so they share a board"
    shutil.copytree(mine.folder, "entries/mine")
    rows = board("entries", "--matrix", "study", "--matrix", "study")
    assert sorted(rows) == ["mine", "study/bit-depth", "study/standard"] and list(rows)[-1] == "mine"
    for name in ("standard", "bit-depth"):
        auto, row = table.loc[name, "auto"], rows[f"study/{name}"]
        assert f" {auto['clean_acc']:.1f} {auto['robust_acc']:.1f} " in row and "measured" in row and row[0] in "12"
    assert "Xu et al., 2018" in rows["study/bit-depth"]


def test_only_a_whole_run_of_the_registrys_protocol_counts(lab):
    assert "run or merge study first" in bench("board", "--matrix", "study", status=2)
    lab.run(samples=10)
    assert "no finished row" in bench("board", "--matrix", "study", status=2)
    lab.run(defense=["standard"])
    assert list(board("--matrix", "study")) == ["study/standard"]
    lab.add("protocols", small=PROTOCOL | {"effort": 1})
    assert "no finished row" in bench("board", "--matrix", "study", status=2)


def test_a_run_refuses_other_images_than_the_protocols(lab):
    lab.add("protocols", small=PROTOCOL | {"sha256": "0" * 64})
    assert "does not hold the images of small" in lab.cli().output
    assert not lab.workspace().database.exists()


def test_an_edit_to_the_matrixs_own_auto_is_seen_beside_the_protocols(lab):
    lab.plan(threats={"l2": ["auto"]}, samples=10, overrides={"auto": {"effort": 0.05}})
    assert "bit-depth" in set(lab.run().query("threat == 'l2'")["defense"])
    lab.plan(overrides={"auto": {"effort": 0.1}})
    table = lab.run(defense=["standard"]).query("defense == 'bit-depth' and attack == 'auto'")
    assert set(table["threat"]) == {"small"}, "the rows of the former effort must not stand under the name"
