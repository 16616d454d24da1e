"""How the harness's own cost grows with images and with cells: python -m benchmarks.scaling

The network is tiny, so that the harness is most of what is measured. Each line is a process of its own.
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.bench.tiny import Tiny

SIZES = [(1_000, 2), (10_000, 2), (100_000, 2), (100, 10), (100, 100), (100, 1_000)]  # images, cells


def measure(study: Tiny) -> tuple[float, float]:
    """CPU seconds and peak megabytes of one run, with its report."""
    command = [sys.executable, "-m", "bench", *study.arguments("--in-process")]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    print("images  cells  CPU s  peak MB  again: CPU s  peak MB")
    for images, cells in SIZES:
        with TemporaryDirectory() as folder:
            study = Tiny(Path(folder), images=images)
            study.plan(samples=images, chunk=250, eps=[(1 + 7 * cell / cells) / 255 for cell in range(cells)])
            (seconds, peak), (idle, idle_peak) = measure(study), measure(study)
            print(f"{images:6} {cells:6} {seconds:6.1f} {peak:8.0f} {idle:13.1f} {idle_peak:8.0f}", flush=True)


if __name__ == "__main__":
    main()
