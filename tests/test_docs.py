"""Runs what the documentation shows, in order, in an empty folder.

A page opts in with `<!-- tested -->`, or `<!-- tested: full -->` if it is slow. Then:

    ```sh                       is run; `bench` in this process, which saves seconds of imports, and the rest by a shell
    ```python                   is run, in one namespace per page
    ```LANGUAGE title="FILE"    is written to FILE
    ```text output              has lines that each occur in what the last block printed
    <!-- save the Python above as FILE -->    writes the page's Python so far

Any other block, such as ```sh untested, is left alone.
"""

import re
import shlex
import subprocess
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from types import ModuleType

import pytest

from tests.bench.command import bench

ROOT = Path(__file__).parents[1]
PIECE = re.compile(r"^```([^\n]*)\n(.*?)^```$|^<!-- save the Python above as (\S+) -->$", re.MULTILINE | re.DOTALL)


def pages():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        if mark := re.search(r"^<!-- tested(: full)? -->$", page.read_text(encoding="utf-8"), re.MULTILINE):
            yield pytest.param(page, id=page.name, marks=[pytest.mark.full] if mark[1] else [])


def command(line):
    words = shlex.split(line, comments=True)
    if words[:1] == ["bench"] and not set(line) & set("|<>&$;"):
        return bench(*words[1:])
    script = f'PATH={shlex.quote(str(Path(sys.executable).parent))}:"$PATH"\n{line}'
    return subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """`follow(text)` does what a page says, and returns how many blocks it ran."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "notebook", notebook := ModuleType("notebook"))

    def follow(text):
        printed, python, ran = "", "", 0
        for info, body, saved in PIECE.findall(text):
            if saved:
                Path(saved).write_text(python, encoding="utf-8")
            elif title := re.search(r'title="(.+)"', info):
                Path(title[1]).write_text(body, encoding="utf-8")
            elif info == "sh":
                printed = "".join(map(command, body.replace("\\\n", "").splitlines()))
            elif info == "python":
                with redirect_stdout(StringIO()) as stream:
                    exec(body, vars(notebook))
                printed, python = stream.getvalue(), python + body
            elif info == "text output":
                for line in body.splitlines():
                    assert line in printed
            ran += info in ("sh", "python")
        return ran

    return follow


@pytest.mark.parametrize("page", list(pages()))
def test_a_page_works_as_written(page, follow):
    assert follow(page.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("```sh\nbench nonsense\n```", AssertionError),
        ("```sh\nfalse | cat\n```", subprocess.CalledProcessError),
        ("```python\nx = 0\n```\n```python\n1 / x\n```", ZeroDivisionError),
        ('```text title="a"\nyes\n```\n```sh\ncat a\n```\n```text output\nno\n```', AssertionError),
    ],
)
def test_a_wrong_page_fails(text, error, follow):
    with pytest.raises(error):
        follow(text)
