"""A benchmark harness and leaderboard for defenses of image classifiers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bench.errors import InputError

if TYPE_CHECKING:
    from bench.api import results, run
    from bench.evaluation import evaluate
    from bench.verification import verify

__all__ = ["InputError", "evaluate", "results", "run", "verify"]
_HOMES = {"evaluate": "bench.evaluation", "results": "bench.api", "run": "bench.api", "verify": "bench.verification"}


def __getattr__(name: str) -> Any:
    """Import on first use: `bench --help` must not wait for pandas or torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'bench' has no attribute '{name}'")
    return getattr(import_module(_HOMES[name]), name)
