"""An edit never shows a stale result, and a change of name or place recomputes nothing."""

import compileall
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from rich.console import Console

import bench
from bench.api.matrices import Request
from bench.cli import main
from bench.errors import InputError
from bench.models.key_file import write_key_file
from tests.bench.scaled import is_idle, scaled
from tests.bench.tiny import NETS, Tiny


def edit_unnoticeably(path, old, new):
    """Same size and same time, which is all that Python's bytecode cache looks at."""
    status = path.stat()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("before", "file"),
    [
        ("SHARE = 1", "plugins.py"),
        ("from helper import SHARE", "helper.py"),
        ("from .helper import SHARE", "helper.py"),
        ("import kit.part; SHARE = kit.SHARE", "kit/__init__.py"),
        ("from kit.part import SHARE", "kit/part.py"),
    ],
)
def test_an_edit_to_a_plugin_or_what_it_imports_is_seen(tiny, before, file):
    (tiny.folder / "kit").mkdir()
    for name in ("helper.py", "kit/__init__.py", "kit/part.py"):
        tiny.write(name, "SHARE = 1")
    tiny.plugins(scaled("SHARE", before))
    compileall.compile_dir(tiny.folder, quiet=1)
    tiny.attack("Scaled", steps=3)
    assert not is_idle(tiny.rows(attack="Scaled", samples=10))
    edit_unnoticeably(tiny.folder / file, "SHARE = 1", "SHARE = 0")
    assert is_idle(tiny.rows(attack="Scaled", samples=10))


def test_a_file_that_a_parameter_names_counts_by_its_content(tiny):
    tiny.plugins(scaled("float(self.file.read_text())") + "    file: Path = Path()")
    tiny.attack("Scaled", file="./share.txt", steps=3)
    tiny.write("share.txt", "1")
    assert not is_idle(tiny.rows())
    edit_unnoticeably(tiny.folder / "share.txt", "1", "0")
    assert is_idle(tiny.rows())


def test_comments_names_and_places_recompute_nothing(tiny, tmp_path_factory):
    tiny.plugins(scaled(1))
    tiny.attack("Scaled", steps=2)
    first, stored = tiny.run(), tiny.stored()
    moved = Tiny(tmp_path_factory.mktemp("elsewhere"))
    shutil.move(tiny.folder / "results", moved.folder)
    moved.write("other.py", '"""A docstring."""\n# A comment.\n\n' + (tiny.folder / "plugins.py").read_text())
    moved.add("attacks", renamed={"use": "./other.py:Scaled", "steps": 2})
    moved.add("threats", everything={"knows": ["weights", "key"], "eps": "8/255"})
    moved.defend("standard")
    moved.plan(threats={"everything": ["renamed", "pgd"]})
    assert "Nothing to compute" in moved.cli().stderr
    assert moved.stored() == stored
    assert moved.table()["robust_acc"].equals(first["robust_acc"])


def swap_data(tiny):
    tiny.save_data(seed=5)


def swap_checkpoint(tiny):
    tiny.save_weights(tiny.network())


def swap_key(tiny):
    (tiny.folder / "k.key").unlink(missing_ok=True)
    write_key_file(tiny.folder / "k.key")


def swap_network(tiny):
    tiny.write(
        "nets.py", (tiny.folder / "nets.py").read_text().replace("classes=4)\n", "classes=4, shape=(3, 8, 8))\n")
    )


@pytest.fixture
def own(tiny):
    """A user's checkpoint, behind a real key."""
    tiny.write("nets.py", NETS + "import functools\nbuild = functools.partial(make, classes=4)\n")
    swap_checkpoint(tiny)
    swap_key(tiny)
    tiny.defend("blockwise", block=2, network="./nets.py:build", checkpoint="./w.pt", key_file="./k.key")
    tiny.plugins(scaled(1))
    tiny.attack("Scaled", steps=1)
    tiny.plan(samples=20)
    return tiny


@pytest.mark.full
@pytest.mark.parametrize("swap", [swap_data, swap_checkpoint, swap_key, swap_network])
def test_other_content_under_the_same_name_is_recomputed(own, swap):
    own.run()
    before = own.stored()
    swap(own)
    assert own.run().equals(own.run("fresh"))
    assert own.stored() == before | own.stored("fresh")
    assert before.keys().isdisjoint(own.stored("fresh"))


class Meddler(Console):
    """Calls `act` once, when the run reports a line that starts with `cue`."""

    def __init__(self, cue, act):
        super().__init__(quiet=True, force_terminal=False)
        self.cue, self.act = cue, act

    def print(self, text="", *_, **__):
        if self.cue and str(text).startswith(self.cue):
            self.cue = None
            self.act()


@pytest.mark.full
@pytest.mark.parametrize(("swap", "name"), [(swap_checkpoint, "w.pt"), (swap_key, "k.key")])
def test_a_file_swapped_during_a_run_fails_the_rest_and_spoils_nothing(own, swap, name):
    original = (own.folder / name).read_bytes()
    Request(own.workspace(), "study").run(Meddler("Attacking 1/", lambda: swap(own)))
    assert list(own.table()["reason"]) == [f"{own.folder / name} changed during the run; run again"] * 3
    (own.folder / name).write_bytes(original)
    own.run(), own.run("fresh")
    own.assert_same("fresh")


@pytest.mark.full
def test_a_worker_that_starts_after_an_edit_runs_the_code_that_was_planned(tiny):
    tiny.write("helper.py", "SHARE = 1")
    tiny.plugins(scaled("SHARE", "from helper import SHARE"))
    tiny.attack("Scaled", steps=3)
    tiny.run("undisturbed")

    def edit():
        tiny.write("helper.py", "SHARE = 0")
        tiny.plugins("half a li")

    Request(tiny.workspace(), "study", workers=2).run(Meddler("Training 1/", edit))
    tiny.assert_same("undisturbed")


@pytest.mark.full
def test_a_worker_that_reads_other_data_than_were_planned_fails(tiny):
    tiny.plan(defenses=["standard", "neg-2"], threats={"white-box": ["pgd", "fgsm"]})
    tiny.run(attack="pgd", defense="standard")  # so the second worker is not needed until the attacks
    Request(tiny.workspace(), "study", workers=2).run(Meddler("Training 1/", lambda: swap_data(tiny)))
    assert "the data set changed during the run; run again" in set(tiny.table()["reason"])


def test_an_installed_plugin_that_python_has_already_loaded_asks_for_a_restart(tiny, monkeypatch):
    tiny.plugins(scaled(1))
    (tiny.folder / "plugins.py").rename(tiny.folder / "installed_attacks.py")
    monkeypatch.syspath_prepend(tiny.folder)
    tiny.add("attacks", pgd={"use": "installed_attacks:Scaled", "steps": 1})
    try:
        __import__("installed_attacks")
        tiny.run()
        edit_unnoticeably(tiny.folder / "installed_attacks.py", "1 * 1.0", "0 * 1.0")
        with pytest.raises(InputError, match=r"installed_attacks.py has changed.*restart"):
            tiny.run()
    finally:
        del sys.modules["installed_attacks"]


def test_new_training_code_keeps_the_old_weights_and_says_so(tiny):
    tiny.run()
    (old,) = tiny.workspace().checkpoints.glob("*.safetensors")
    tiny.write("nets.py", NETS.replace("0.1", "0.2"))
    assert all("stale-weights" in flags for flags in tiny.run(keep_stale=True)["flags"])
    assert list(old.parent.glob("*.safetensors")) == [old]
    assert "The code that trained standard has changed" in tiny.cli("--in-process").stderr
    assert len(list(old.parent.glob("*.safetensors"))) == 2
    assert not any("stale-weights" in flags for flags in tiny.table()["flags"])


@pytest.mark.parametrize("folder", ["checkpoints", "prepared"])
def test_a_damaged_cached_file_is_recomputed(tiny, folder):
    tiny.add("attacks", search=[{"use": "key-search", "images": 8}, {"use": "pgd", "steps": 1}])
    tiny.plan(defenses=["neg-2"], threats={"stolen-weights": ["search"]})
    tiny.run(samples=10), tiny.run("whole")
    (path,) = (tiny.folder / "results" / folder).glob("*.safetensors")
    os.truncate(path, path.stat().st_size // 2)
    assert tiny.run().equals(tiny.table("whole"))


def test_an_edit_in_a_sibling_folder_is_seen_and_one_to_a_file_that_is_not_imported_is_not(tiny):
    for name in ("models", "eval"):
        (tiny.folder / name).mkdir()
    tiny.write("models/share.py", "SHARE = 1")
    tiny.write("unused.py", "")
    tiny.plugins(scaled("SHARE") + "sys.path.append(str(HERE.with_name('models')))\nfrom share import SHARE\n")
    tiny.write("eval/attack.py", (tiny.folder / "plugins.py").read_text() + "if __name__ == '__main__': import unused")
    tiny.add("attacks", Scaled={"use": "./eval/attack.py:Scaled", "steps": 3})
    tiny.plan(threats={"white-box": ["Scaled"]})
    assert not is_idle(tiny.rows())
    tiny.write("unused.py", "edited = True")
    assert "Nothing to compute" in tiny.cli("--in-process").stderr
    tiny.write("models/share.py", "SHARE = 0")
    assert is_idle(tiny.rows())


def test_a_model_whose_outputs_change_gets_new_results_and_its_old_ones_back(tiny, monkeypatch):
    tiny.run()
    (trained,) = tiny.workspace().checkpoints.glob("*.safetensors")
    tiny.plugins("class Sign(Defense):\n def logits(self, net, x, key, rng): return net(x) * int(os.environ['SIGN'])")
    tiny.defend("./plugins.py:Sign", network="./nets.py:make", checkpoint=str(trained), normalize="stored")
    found = []
    for sign in ("1", "-1", "1"):
        monkeypatch.setenv("SIGN", sign)
        found.append(("Nothing to compute" in tiny.cli("--in-process").stderr, tiny.table()["clean_acc"][0]))
    assert found[0][1] > 50 > found[1][1] and not found[1][0] and found[2] == (True, found[0][1])


def test_report_says_what_has_changed_since_the_run(tiny):
    tiny.run()

    def notice():
        return CliRunner().invoke(main, ["report", "--out", str(tiny.folder)]).stderr

    assert not notice()
    tiny.write("nets.py", NETS.replace("0.1", "0.2"))
    tiny.plan(samples=20)
    assert "Changed since study ran: nets.py, registry.yaml" in notice()


@pytest.mark.full
def test_moving_renaming_or_editing_our_own_modules_recomputes_nothing(tiny, tmp_path_factory):
    tiny.plan(defenses=["standard", "neg-2"], threats={"white-box": ["pgd", "fgsm"]})
    tiny.run()
    package = tmp_path_factory.mktemp("upgraded") / "bench"
    shutil.copytree(Path(bench.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    moves = {"attacks/gradient/pgd": "attacks/projected", "defenses/blockwise": "defenses/core/keyed"}
    moves |= {"defenses/core/training": "defenses/loop", "runner/judge": "runner/jobs/referee"}
    for old, new in moves.items():
        (package / f"{old}.py").rename(package / f"{new}.py")
    for path in package.rglob("*.py"):
        text = path.read_text() + "\n_EDITED = True\n"
        for old, new in moves.items():
            text = text.replace(old.replace("/", "."), new.replace("/", "."))
        path.write_text(text)
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    script = f"import bench.cli, bench.defenses.loop; bench.cli.main({tiny.arguments()})"
    done = subprocess.run([sys.executable, "-P", "-c", script], env=environment, capture_output=True, text=True)
    assert "Nothing to compute" in done.stderr
