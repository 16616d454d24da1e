"""`bench status`, and the lines that a run writes to a log."""

import io
import json
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.context import ForkServerProcess
from types import SimpleNamespace

import pytest
from filelock import FileLock
from rich.console import Console

from bench.api.matrices import Request
from bench.runner import progress
from bench.runner.jobs.train import TrainJob
from tests.bench.command import bench
from tests.bench.executors.waiting import wait_until

WAITS = """
class Waits(PGD):
    def perturb(self, *arguments):
        while not (HERE / "go").exists():
            time.sleep(0.01)
        return super().perturb(*arguments)

@dataclass(frozen=True)
class Stages(Suite):
    def offered(self, setting, threat):
        return [Stage("first", (PGD(steps=1),)), Stage("second", (Waits(steps=1),))]
"""


def table(printed):
    return [line.split() for line in printed.splitlines() if re.search(r"( +\d+){4} *$", line)]


def test_an_empty_folder_stays_empty_and_torch_is_not_imported(tmp_path, tiny):
    (empty := tmp_path / "empty").mkdir()
    assert "Nothing is running.\nNo results are stored" in bench("status", "--out", empty)
    assert list(empty.iterdir()) == []
    tiny.run()
    code = "import sys; sys.modules['torch'] = None; from bench.cli import main; main()"
    for command in (["status"], ["rm", "--matrix", "study", "--yes"]):
        subprocess.run([sys.executable, "-c", code, *command], cwd=tiny.folder, check=True)


def test_cells_are_counted_as_stored_failed_or_left(tiny):
    tiny.plugins("class Raises(PGD):\n    def perturb(self, *arguments): raise KeyError('why')")
    tiny.attack("Raises")
    tiny.plan(defenses=["standard", "neg-2"], samples=10)
    tiny.run(defense="standard")
    assert table(bench("status", "--out", tiny.folder)) == [["study", "1", "1", "2", "0"]]
    printed = bench("status", "--out", tiny.folder, "--matrix", "study")
    assert table(printed) == [["standard", "1", "1", "0", "0"], ["neg-2", "0", "0", "2", "0"]]
    assert "Failed: standard, seed 0, white-box, Raises: KeyError: 'why'" in printed
    assert "did you mean 'study'" in bench("status", "--out", tiny.folder, "--matrix", "stud", status=2)


@pytest.mark.parametrize("isolated", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_silent_job_shows_in_the_log_and_in_the_status(tiny, monkeypatch, isolated):
    monkeypatch.setattr(progress, "_STATUS_SECONDS", 0.02)
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0.02)
    tiny.plugins(WAITS)
    tiny.attack("Stages")
    tiny.plan(seeds=[7])
    log, line = io.StringIO(), r"Attacking 1/2: standard: Stages, seed 7, stage second; 40/120 images, about .* left"
    with ThreadPoolExecutor() as pool:
        run = pool.submit(Request(tiny.workspace(), "study", isolated=isolated).run, Console(file=log))
        try:
            wait_until(lambda: len(re.findall(line, log.getvalue())) > 2 or run.done(), 60)
            printed = bench("status", "--out", tiny.folder)
        finally:
            tiny.write("go", "")
        run.result()
    assert f"Running: process {os.getpid()} on {socket.gethostname()}, matrix study" in printed
    assert re.search(line, printed)
    assert re.search(r"Training 1/1: standard, seed 7, epoch \d of 3", log.getvalue())
    assert "Nothing is running" in bench("status", "--out", tiny.folder)


@pytest.mark.parametrize(
    ("host", "age", "is_running"), [(socket.gethostname(), 0, False), ("node7", 0, True), ("node7", 600, False)]
)
def test_a_holder_file_without_its_lock_counts_only_if_another_host_just_wrote_it(tiny, host, age, is_running):
    (holder := tiny.workspace().results / "run.holder").parent.mkdir()
    holder.write_text(json.dumps({"pid": os.getpid(), "host": host, "matrix": "study", "progress": []}))
    os.utime(holder, (0, holder.stat().st_mtime - age))
    assert ("Running: " in bench("status", "--out", tiny.folder)) == is_running


def test_a_run_waits_for_a_reader_of_the_status(tiny):
    tiny.workspace().results.mkdir()
    with ThreadPoolExecutor() as pool:
        with FileLock(tiny.workspace().results / "run.alive"):
            run = pool.submit(tiny.run)
            wait_until(lambda: (tiny.workspace().results / "run.holder").exists() or run.done())
        assert set(run.result()["status"]) == {"done"}


def test_a_run_with_nothing_to_do_starts_no_worker(tiny, monkeypatch):
    tiny.run()
    monkeypatch.setattr(ForkServerProcess, "start", lambda self: pytest.fail("a worker was started"))
    assert "Nothing to compute" in tiny.cli("--workers", 2).stderr


def test_a_stage_that_a_job_announces_is_shown(tiny):
    job = TrainJob(label="mine", spec=SimpleNamespace(seed=3), member=0, checkpoint="weights", epochs=2)
    log, events = io.StringIO(), [(job, None), (job, SimpleNamespace(epochs=0, stage="warm-up"))]
    list(progress.with_progress(events, [job], "study", tiny.workspace(), Console(file=log)))
    assert "Training 1/1: mine, seed 3, warm-up; 0/2 epochs, time left not known yet" in log.getvalue()


def test_probing_a_model_counts_as_no_image_and_gives_no_estimate(tiny):
    tiny.plan(samples=10)
    Request(tiny.workspace(), "study", isolated=False).run(Console(file=(log := io.StringIO())))
    assert "Clean images 1/1: standard, seed 0; 0/10 images, time left not known yet" in log.getvalue()
