"""Follows every page of the manual as a reader would, block by block, in a folder that holds a reader's own files.

    ```sh                       is run, line by line. `bench run` is scaled down, and `make` is a dry run.
    ```python                   is run, in one namespace per page
    ```yaml                     is saved as registry.yaml and loaded, with its data sets
    ```sql                      must find rows in the page's database
    ```text output              has lines that each occur in what the last command block printed
    ```LANGUAGE title="FILE"    is saved as FILE too; a later block of that title adds to it
    ```sh not-run="REASON"      is only parsed, like a command in the prose. So is Python with that mark.

Links, and the project's files and Python names that a page mentions, must exist.
"""

import os
import re
import shlex
import sqlite3
import subprocess
import sys
from contextlib import closing, redirect_stdout
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType, SimpleNamespace

import click
import numpy as np
import pytest
import torch
from markdown_it import MarkdownIt
from PIL import Image

from bench import InputError
from bench.cli import main
from bench.config.document import Place
from bench.config.fields import field_names
from bench.config.imports import load_object
from bench.config.matrix import open_registry, resolve
from bench.runner.selection import Selection
from bench.workspace import Workspace
from benchmarks.__main__ import main as benchmarks
from tests.bench.command import bench
from tests.bench.tiny import NETS, patterns

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND = re.compile(r"(?:\w+=\S* )*(?:\.venv/bin/)?(bench|make|python -m benchmarks\S*)(?: ([^|<>&;]*)|$)")
OUR_FILE = re.compile(r"(?<!\S)(?:bench|attacks|defenses|benchmarks|tests|docs|\.ci)/[\w./-]+")
OUR_NAME = re.compile(r"(?<![\w./-])(?:bench|attacks|defenses)(?!\.py\b)(?:\.\w+)+")
CUT_TO_ONE = {"epochs", "steps", "max_iter", "classes", "draws", "count", "restarts", "queries", "recovery_steps"}


def tokens(text, *kinds):
    everything = (each for block in MarkdownIt("js-default").parse(text) for each in (block, *(block.children or ())))
    return [token for token in everything if token.type in kinds]


def lines(block):
    return block.replace("\\\n", "").splitlines()


def anchors(page):
    prose = re.sub(r"(?ms)^```.*?^```$", "", page.read_text(encoding="utf-8"))
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.+)", prose)]


def check_references(text, page):
    for link in tokens(text, "link_open", "image"):
        path, _, anchor = (link.attrs.get("href") or link.attrs["src"]).partition("#")
        if "://" not in path:
            target = page.parent / path if path else page
            assert target.exists(), f"no file {path}"
            assert not anchor or anchor in anchors(target), f"no heading {anchor} in {target.name}"
    options = {name for each in (*main.commands.values(), benchmarks) for param in each.params for name in param.opts}
    for code in tokens(text, "code_inline", "fence"):
        for path in OUR_FILE.findall(code.content):
            assert (ROOT / path).exists(), f"no file {path}"
        for name in OUR_NAME.findall(code.content):
            resolve_name(name)
        if option := re.match(r"--[\w-]+", code.content):
            assert option[0] in options, f"no option {option[0]}"


def study_of(words):
    """Parses a `bench` command, and looks up the matrix, the filters and the overrides that it names."""
    context = main.commands[words[0]].make_context(words[0], words[1:])
    given = {"registry": None, "matrix": None, "settings": None} | context.params
    if given["matrix"] in (None, "NAME", "[NAME]"):
        return None
    registry = open_registry(Workspace.at(registry=given["registry"]).registry)
    study = resolve(registry, given["matrix"], settings=given["settings"])
    filters = (given.get(kind, ()) for kind in ("defense", "threat", "attack"))
    Selection(*([names] if isinstance(names, str) else names for names in filters)).check(study)
    return study


def parse(line):
    """Checks one of our commands without doing its work."""
    if not (match := COMMAND.match(line.removeprefix("sudo "))):
        return
    program, words = match[1], shlex.split(match[2] or "", comments=True)
    if program == "make":
        subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
    elif program == "python -m benchmarks":
        benchmarks([*words, "--list"], standalone_mode=False)
    elif program != "bench":
        assert find_spec(program.split()[-1]), f"no module for {program}"
    elif words and words[0].startswith("-"):
        bench(*words)
    elif words[1:]:
        study_of(words)
    elif words:  # named alone, without the arguments that it needs
        assert words[0] in main.commands, f"no command {words[0]}"


def scaled_down(study):
    """The options that shrink a run to seconds."""
    assert study.dataset in ("fashion-sample", "mine"), f'a run on {study.dataset} needs not-run="REASON"'
    settings = {"matrix.seeds=[0]"} | {
        f"{trial.entry}.{name}=1"
        for trial in study.attacks[len(study.protocols) :]  # a protocol's `auto` comes first, and is fixed
        for step in trial.attack
        for name in CUT_TO_ONE & {*field_names(step.cls), *step.entry}
    }
    if len(study.models) > 1 and study.dataset == "fashion-sample":  # a page may rely on a lone model's accuracy
        settings.add("quick.epochs=1")
    return ["--in-process", "--samples=8", *(f"--set={each}" for each in settings)]


def run(line):
    """What the line prints. `bench` runs in this process where it can, which saves seconds of imports."""
    words = shlex.split(line, comments=True)
    if words[:2] == ["bench", "run"]:
        return bench(*words[1:], *scaled_down(study_of(words[1:])))
    if words[:1] == ["bench"] and not set(line) & set("|<>&$;"):
        return bench(*words[1:])
    if words[:1] == ["make"]:
        parse(line)
        return ""
    assert not re.search(r"\bbench run\b", line), 'only a plain `bench run` is scaled down; this needs not-run="REASON"'
    return subprocess.check_output(["bash", "-eo", "pipefail", "-c", line], text=True)


def load(file):
    registry = open_registry(file.absolute())
    for name in registry.own.get("datasets", ()):
        registry.dataset(name, Place(file)).instance.load(Path.cwd())


def follow(text):
    printed, saved = "", {}
    for block in tokens(text, "fence"):
        language, *rest = shlex.split(block.info) or ["text"]
        marks, body = dict(each.partition("=")[::2] for each in rest), block.content
        if title := marks.get("title"):
            saved[title] = saved.get(title, "") + body
            Path(title).write_text(saved[title], encoding="utf-8")
        if language == "sh" and marks.get("not-run"):
            for line in lines(body):
                parse(line)
        elif language == "python" and marks.get("not-run"):
            compile(body, "page", "exec")
        elif language == "sh":
            printed = "".join(map(run, lines(body)))
        elif language == "python":
            with redirect_stdout(StringIO()) as stream:
                exec(body, vars(sys.modules["notebook"]))
            printed = stream.getvalue()
        elif language == "yaml":
            (file := Path(title or "registry.yaml")).write_text(saved.get(title, body), encoding="utf-8")
            load(file)
        elif language == "sql":
            with closing(sqlite3.connect(Workspace.at().database)) as connection:
                assert connection.execute(body).fetchall()
        else:
            assert language == "text", f"nothing tests a block of {language}"
            for line in lines(body) if "output" in marks else ():
                assert line in printed


def check(text, page):
    check_references(text, page)
    for code in tokens(text, "code_inline"):
        parse(code.content)


@pytest.fixture(autouse=True)
def readers_folder(tmp_path, monkeypatch):
    """Holds the files that the pages take for the reader's own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setitem(sys.modules, "notebook", ModuleType("notebook"))
    # A rare key changes images too little for its watermark to be told from others.
    monkeypatch.setattr("bench.models.key_file.secrets", SimpleNamespace(token_hex=lambda size: "ab" * size))
    x, y = patterns(128)
    np.savez("mine.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    Path("photos/n02099601").mkdir(parents=True)
    Image.new("RGB", (8, 8)).save("photos/n02099601/dog.png")
    Path("pets").mkdir()
    for number in range(6):
        Image.new("RGB", (8, 8)).save(f"pets/{('Bengal', 'pug')[number % 2]}_{number}.jpg")
    Path("bits.py").write_text("from bench.defenses.bit_depth import BitDepth")
    Path("nets.py").write_text(NETS)
    torch.save(load_object("./nets.py:make", Place(tmp_path / "registry.yaml"))().state_dict(), "w.pt")
    for folder in ("weights", "baselines", "../baselines"):
        Path(folder).mkdir(exist_ok=True)


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Pages share what they train. A checkpoint's name is its content's address, so they cannot mislead each other."""
    return tmp_path_factory.mktemp("checkpoints")


def with_speed(page):
    blocks = tokens(page.read_text(encoding="utf-8"), "fence")
    trains = any(re.search(r"(?m)^bench (run|check)", each.content) for each in blocks if "not-run" not in each.info)
    return pytest.param(page, id=page.name, marks=[pytest.mark.full] if trains else [])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_what_a_page_mentions_exists(page):
    check(page.read_text(encoding="utf-8"), page)


@pytest.mark.parametrize("page", list(map(with_speed, PAGES)))
def test_a_page_works_as_written(page, checkpoints):
    Workspace.at().results.mkdir()
    Workspace.at().checkpoints.symlink_to(checkpoints)
    follow(page.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("```sh\nbench nonsense\n```", AssertionError),
        ("```sh\nfalse | cat\n```", subprocess.CalledProcessError),
        ("```sh\nmake nonsense\n```", subprocess.CalledProcessError),
        ("```sh\nbench run --matrix cifar10-cpu\n```", AssertionError),
        ("```bash\ntrue\n```", AssertionError),
        ('```sh not-run="slow"\nA=1 bench run --nonsense\n```', click.NoSuchOption),
        ('```sh not-run="slow"\nbench verify ./suspect.py:predict\n```', click.MissingParameter),
        ("```python\nx = 0\n```\n```python\n1 / x\n```", ZeroDivisionError),
        ('```text title="a"\nyes\n```\n```sh\ncat a\n```\n```text output\nno\n```', AssertionError),
        ("```yaml\ndefenses: {mine: {use: jpeg, nonsense: 1}}\n```", InputError),
        ("| a |\n|---|\n| `bench run --matrix nonsense` |", InputError),
        ("`bench nonsense`", AssertionError),
        ("`bench plan --defense nonsense`", InputError),
        ("`python -m benchmarks nonsense`", click.UsageError),
        ("`--nonsense`", AssertionError),
        ("`bench/nonsense.py`", AssertionError),
        ("`bench.nonsense`", AttributeError),
        ("[a](nonsense.md)", AssertionError),
        ("[a](CONTRIBUTING.md#nonsense)", AssertionError),
    ],
)
def test_a_wrong_page_fails(text, error):
    with pytest.raises(error):
        check(text, PAGES[0])
        follow(text)
