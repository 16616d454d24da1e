"""A file that a plugin opens by itself counts by its content."""

import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

from bench.errors import InputError
from bench.store.merge_folders import merge_from
from tests.bench.scaled import is_idle, scaled


@pytest.mark.parametrize(
    ("share", "file"),
    [
        ("float((HERE / 'share.txt').read_text().split()[-1])", "share.txt"),
        ("__import__('importlib').import_module('know' + 'n').SHARE", "known.py"),
    ],
)
def test_a_file_that_a_plugin_opens_by_itself_counts_by_its_content(tiny, share, file):
    tiny.write(file, "SHARE = 1")
    tiny.plugins(scaled(share, "log = HERE / 'log'; log.write_text((log.read_text() if log.exists() else '') + '.')"))
    tiny.attack("Scaled", steps=3)
    assert not is_idle(tiny.rows())
    assert "Nothing to compute" in tiny.cli("--in-process").stderr
    tiny.write(file, "SHARE = 0")
    assert is_idle(tiny.rows())
    tiny.write(file, "SHARE = 1")
    assert "Nothing to compute" in tiny.cli("--in-process").stderr


@pytest.mark.parametrize(
    ("read", "options"),
    [
        ("load_file(self.file)['share']", ["--in-process"]),
        ("torch.export.load(self.file).state_dict['share']", ["--in-process"]),
        pytest.param("safe_open(filename=self.file, framework='pt').get_tensor('share')", [], marks=pytest.mark.full),
    ],
)
def test_a_file_that_compiled_code_reads_counts_by_its_content(tiny, read, options):
    imports = "from safetensors import safe_open\nfrom safetensors.torch import load_file\n"
    tiny.plugins(imports + scaled(read) + "    file: str = ''")
    tiny.attack("Scaled", steps=3, file=(file := str(tiny.folder / "weights.pt2")))
    for share in (1, 0):
        module = torch.nn.Identity()
        module.register_buffer("share", torch.tensor(float(share)))
        if "export" in read:
            torch.export.save(torch.export.export(module, (torch.ones(1),)), file)
        else:
            save_file(module.state_dict(), file)
        tiny.cli(*options)
        assert is_idle(tiny.table().set_index("attack")) == (not share)


def reading_share(tiny, file):
    file.write_text("1")
    tiny.plugins(scaled(f"float(Path({str(file)!r}).read_text())"))
    tiny.attack("Scaled", steps=3)
    return file


def test_a_file_outside_the_project_still_counts_after_the_project_has_moved(tiny, tmp_path_factory):
    file = reading_share(tiny, tmp_path_factory.mktemp("shared") / "share.txt")
    tiny.run()
    tiny.folder = shutil.copytree(tiny.folder, tmp_path_factory.mktemp("moved") / "deeper")
    assert "Nothing to compute" in tiny.cli("--in-process").stderr
    file.write_text("0")
    assert is_idle(tiny.rows()) and is_idle(tiny.rows())


def test_an_opened_file_counts_even_if_its_date_lies_ahead(tiny):
    file = reading_share(tiny, tiny.folder / "share.txt")
    os.utime(file, (file.stat().st_mtime + 3600,) * 2)
    tiny.run()
    file.write_text("0")
    assert is_idle(tiny.rows())


def test_a_merge_keeps_track_of_opened_files(tiny):
    file = reading_share(tiny, tiny.folder / "share.txt")
    tiny.run("first")
    merge_from(tiny.folder / "first", tiny.workspace())
    file.write_text("0")
    assert is_idle(tiny.rows())
    tiny.run("second")
    with pytest.raises(InputError, match=r"share\.txt"):
        merge_from(tiny.folder / "second", tiny.workspace())


def test_equal_plugins_that_read_their_own_folders_files_are_two_models(tiny):
    tiny.run()
    (trained,) = tiny.workspace().checkpoints.glob("*.safetensors")
    tiny.plugins(
        "class Sign(Defense):\n def logits(self, net, x, *_): return net(x) * int((HERE / 'sign').read_text())"
    )
    for name, sign in (("right", "1"), ("wrong", "-1")):
        (tiny.folder / name).mkdir()
        shutil.copy(tiny.folder / "plugins.py", tiny.folder / name)
        tiny.write(f"{name}/sign", sign)
        given = {"network": "./nets.py:make", "checkpoint": str(trained), "normalize": "stored"}
        tiny.add("defenses", **{name: {"use": f"./{name}/plugins.py:Sign", **given}})
    tiny.plan(defenses=["right", "wrong"])
    accuracy = tiny.run().groupby("defense")["clean_acc"].first()
    assert accuracy["right"] > 50 > accuracy["wrong"]
