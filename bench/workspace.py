"""Where things are kept."""

import os
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Workspace:
    out: Path
    data: Path
    registry: Path | None

    @classmethod
    def at(cls, out: PathLike = ".", data: PathLike | None = None, registry: PathLike | None = None) -> "Workspace":
        if registry is None and Path("registry.yaml").is_file():
            registry = "registry.yaml"
        return cls(
            _absolute(out),
            _absolute(data or os.environ.get("BENCH_DATA") or user_cache_path("defense-bench")),
            None if registry is None else _absolute(registry),
        )

    @property
    def results(self) -> Path:
        return self.out / "results"

    @property
    def database(self) -> Path:
        return self.results / "results.sqlite"

    @property
    def checkpoints(self) -> Path:
        return self.results / "checkpoints"

    @property
    def prepared(self) -> Path:
        return self.results / "prepared"

    @property
    def slurm(self) -> Path:
        return self.results / "slurm"

    @property
    def reports(self) -> Path:
        return self.out / "reports"


def _absolute(path: PathLike) -> Path:
    return Path(path).expanduser().absolute()
