"""Timing work, and cutting it short."""

import signal
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NamedTuple

import torch

_MOST_RUNS = 3
_RING_AGAIN = 0.5  # seconds


class OutOfTime(BaseException):
    """Not an `Exception`, which the harness would take for a failed cell and carry on."""


class Timed[Result](NamedTuple):
    seconds: float  # the fastest run
    first_seconds: float
    result: Result  # of the first run


def timed[Result](work: Callable[[], Result], repeat_seconds: float = 0, cpu_time: bool = False) -> Timed[Result]:
    """Runs the work again, up to three times, while the total is below `repeat_seconds`."""
    now = time.process_time if cpu_time else _now
    times: list[float] = []
    results = []
    while not times or (len(times) < _MOST_RUNS and sum(times) < repeat_seconds):
        started = now()
        results.append(work())
        times.append(now() - started)
    return Timed(min(times), times[0], results[0])


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


@contextmanager
def capped(seconds: float) -> Iterator[None]:
    """Raise `OutOfTime` in the body after this long. Caps may be nested."""
    signal.signal(signal.SIGALRM, _interrupt)
    outer, started = signal.getitimer(signal.ITIMER_REAL)[0], time.perf_counter()
    signal.setitimer(signal.ITIMER_REAL, min(seconds, outer or seconds), _RING_AGAIN)
    try:
        yield
    finally:
        left = max(outer - (time.perf_counter() - started), _RING_AGAIN) if outer else 0
        signal.setitimer(signal.ITIMER_REAL, left, _RING_AGAIN)


def _interrupt(_signal: int, frame: FrameType | None) -> None:
    """Half an import, or half the capture of a CUDA graph, would break the cases that follow."""
    importing = any("importlib._bootstrap" in each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
    if not importing and not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        raise OutOfTime
