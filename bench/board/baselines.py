"""The rows of a site that come from the maintainer's own runs, and so need no bundle."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from bench.board.submissions import MAX_CHARACTERS, Description
from bench.config.protocols import Protocol
from bench.defenses.core.architectures import ARCHITECTURES
from bench.errors import InputError
from bench.report.references import Bibliography, Text, network_method, plugin_method
from bench.scoring.outcomes import Rates
from bench.scoring.ranking import Place
from bench.scoring.rows import Row
from bench.scoring.table import Results
from bench.store.database import Store, StoredMatrix
from bench.workspace import Workspace


@dataclass(eq=False, kw_only=True)
class Baseline:
    """A stored worst case under one protocol."""

    evidence: ClassVar[str] = "measured"

    protocol: Protocol
    name: str  # unique on its board
    description: Description
    matrix: str
    note: str
    seed: int
    trials: int
    clean: Rates
    robust: Rates
    flags: tuple[str, ...]
    ranks: bool
    place: Place = field(default_factory=lambda: Place(None, []))


def read_baselines(workspace: Workspace, matrices: Sequence[str], protocols: Sequence[Protocol]) -> list[Baseline]:
    """A model that several of the matrices hold under one name stands once, with its lowest result."""
    lowest: dict[tuple[Protocol, str, str | None], Baseline] = {}
    if matrices and not workspace.database.exists():
        raise InputError(f"there are no results in {workspace.database}; run or merge {matrices[0]} first")
    for name in matrices:
        results = Results.read(Store(workspace.database), name)
        if not (found := [(each, row) for each in protocols for row in _finished(results, each)]):
            raise InputError(f"matrix {name} has no finished row under a protocol as this registry defines it")
        for protocol, row in found:
            baseline = _baseline(protocol, row, results.matrix)
            key = protocol, row.entry.defense, row.entry.model
            lowest[key] = min(lowest.get(key, baseline), baseline, key=lambda each: each.robust.sum())
    return list(lowest.values())


def _finished(results: Results, protocol: Protocol) -> Iterator[Row]:
    """Each defense's worst case at its first seed, if the protocol's `auto` has met all of the protocol's images."""
    threat = results.matrix.protocols.get(protocol.settings)
    for score in results.scores:
        if score.board.threat == threat and score.first.is_worst_case and score.done:
            auto = score.attacks["auto"].first
            if auto.n >= protocol.samples:
                yield score.first


def _baseline(protocol: Protocol, row: Row, matrix: StoredMatrix) -> Baseline:
    return Baseline(
        protocol=protocol,
        name=f"{matrix.name}/{row.entry.defense}",
        description=_description(row, matrix),
        matrix=matrix.name,
        note=matrix.presentation.get("note") or "",
        seed=row.entry.seed,
        trials=max(part.cell.trials for part in row.parts),
        clean=row.robust_under([], protocol.samples),
        robust=row.robust_under(row.parts, protocol.samples),
        flags=row.flags,
        ranks=row.ranked,
    )


def _description(row: Row, matrix: StoredMatrix) -> Description:
    provenance = row.provenance
    method = plugin_method(provenance.defense, matrix)
    is_shipped = provenance.defense.get("use") not in matrix.presentation.get("users_plugins", ())
    from_scratch = is_shipped and provenance.recipe and provenance.network in ARCHITECTURES
    text: Text = [method.name, method.citation]
    return Description(
        name=row.entry.defense[:MAX_CHARACTERS],
        paper=Bibliography([text]).plain(text)[:MAX_CHARACTERS],
        architecture=network_method(provenance.network).name[:MAX_CHARACTERS],
        extra_data=False if from_scratch else None,
    )
