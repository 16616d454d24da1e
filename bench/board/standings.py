"""From submissions, verdicts and the maintainer's own runs, to the rows of each board. No bundle's code runs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from bench.board.baselines import Baseline, read_baselines
from bench.board.bundle import MANIFEST, Bundle, Result
from bench.board.challenges import Challenged, is_challenge, read_challenge
from bench.board.submissions import Challenge, Description, RefusedError, keep_apart, printable
from bench.board.verdicts import Judged, Measured, Verdict, verdicts_on
from bench.config.catalog import Registry
from bench.config.matrix import COMMAND_LINE
from bench.config.protocols import Protocol, read_protocol
from bench.errors import InputError
from bench.scoring.flags import PREVENT_RANK, in_order
from bench.scoring.outcomes import Rates, beats
from bench.scoring.ranking import Place
from bench.workspace import Workspace


@dataclass(eq=False)
class Standing:
    """An entry under one protocol."""

    bundle: Bundle
    result: Result
    verdict: Verdict | None  # the latest, if it confirmed the bundle
    measured: Measured
    flags: tuple[str, ...]
    lowered: list[tuple[Challenge | None, float]] = field(default_factory=list)  # in points; None is the fresh attack
    unchecked: list[Challenge] = field(default_factory=list)
    place: Place = field(default_factory=lambda: Place(None, []))

    @property
    def name(self) -> str:
        return self.bundle.folder.name

    @property
    def description(self) -> Description:
        return self.bundle.description

    @property
    def evidence(self) -> str:
        return "verified" if self.verdict else "self-reported"

    @property
    def trials(self) -> int:
        return self.measured.trials

    @property
    def claimed(self) -> Rates:
        return self.bundle.outcomes[self.result.protocol.name].robust

    @property
    def clean(self) -> Rates:
        return self.measured.clean_rates

    @property
    def robust(self) -> Rates:
        return self.measured.robust

    @property
    def ranks(self) -> bool:
        return bool(self.verdict) and not PREVENT_RANK.intersection(self.flags)

    def lower(self, images: Judged, credit: Challenge | None) -> None:
        before = self.robust.mean()
        self.measured = self.measured.lowered_by(images)
        if (points := 100 * float(before - self.robust.mean())) > 0:
            self.lowered.append((credit, points))


@dataclass
class Board:
    protocol: Protocol
    is_known: bool  # the maintainer's registry defines it
    rows: list[Standing | Baseline]

    def rank(self) -> None:
        """A number that nobody has confirmed stands below all that somebody has."""
        self.rows.sort(key=lambda row: (-row.robust.sum(), -row.clean.sum()))
        self.rows.sort(key=lambda row: (not row.ranks, row.evidence == "self-reported"))
        ranked = {row: row.robust for row in self.rows if row.ranks}
        for row, robust in ranked.items():
            rivals = {other: beats(ranked[other], robust) for other in ranked if other is not row}
            tied = [other for other, wins in rivals.items() if not wins and not beats(robust, ranked[other])]
            row.place = Place(1 + sum(rivals.values()), [other.name for other in tied])


class Standings:
    def __init__(self, folder: Path | None, matrices: Sequence[str], workspace: Workspace) -> None:
        if folder:
            keep_apart(workspace, folder)
        self.workspace, self.registry = workspace, Registry(workspace.registry)
        names = self.registry.sections["protocols"]
        self.protocols = {name: read_protocol(self.registry, name, COMMAND_LINE) for name in names}
        self.refused: dict[str, str] = {}  # the reason, by folder
        self.unjudged: list[Path] = []
        self._rows: dict[str, dict[str, Standing]] = {}  # by folder and protocol
        self._baselines = read_baselines(workspace, matrices, list(self.protocols.values()))
        if folder:
            self._read_submissions(folder)

    def _read_submissions(self, folder: Path) -> None:
        paths = sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith("."))
        if not paths or is_challenge(folder) or (folder / MANIFEST).exists():
            raise InputError(f"{folder} must hold the entries as its subfolders, each as `bench pack` wrote it")
        challenges = []
        for path in sorted(paths, key=is_challenge):
            with self._refusing(path):
                if path.is_symlink():
                    raise InputError("it is a link; put the folder itself here")
                if is_challenge(path):
                    challenges.append(self._challenge(path))
                else:
                    self._rows[path.name] = self._entry(Bundle.read(path, self.registry))
        # An image's credit goes to whoever was confirmed first.
        confirmed = [(verdict, row, challenge) for verdict, row, challenge in challenges if verdict]
        for verdict, row, challenge in sorted(confirmed, key=lambda each: each[0].time):
            measured = verdict.results[row.result.protocol.name]
            if measured.trials != row.measured.trials:  # a self-reported row may claim draws that its model lacks
                row.measured = measured
            row.lower(measured.fresh, challenge)

    def boards(self) -> list[Board]:
        """The registry's protocols that have an entry, and then each other setting that entries share."""
        rows: dict[tuple[bool, Protocol], list[Standing | Baseline]] = defaultdict(list)
        for baseline in self._baselines:
            rows[True, baseline.protocol].append(baseline)
        for row in (row for by_protocol in self._rows.values() for row in by_protocol.values()):
            protocol, is_known = row.result.protocol, row.result.protocol.name in row.bundle.known
            rows[is_known, self.protocols[protocol.name] if is_known else replace(protocol, title="")].append(row)
        boards = [Board(protocol, is_known, each) for (is_known, protocol), each in rows.items()]
        for board in boards:
            board.rank()
        order = list(self.protocols)
        return sorted(boards, key=lambda board: order.index(board.protocol.name) if board.is_known else len(order))

    @contextmanager
    def _refusing(self, path: Path) -> Iterator[None]:
        """One bad submission must not take the site down, nor put this machine's paths on it."""
        try:
            yield
        except (InputError, RefusedError, OSError) as error:
            reason = str(error).replace(str(path), path.name)
            self.refused[printable(path.name)] = printable(reason)[:500]

    def _entry(self, bundle: Bundle) -> dict[str, Standing]:
        verdicts = verdicts_on(self.workspace, bundle.digest)
        if verdicts and verdicts[-1].refusal:
            raise RefusedError(verdicts[-1].refusal)
        rows = {}
        for result in bundle.manifest.results:
            name, claimed = result.protocol.name, bundle.outcomes[result.protocol.name]
            # A verdict that rested on the bundle's own data says nothing of a protocol that has since been defined.
            usable = [
                each
                for each in verdicts
                if not each.refusal and not (name in bundle.known and each.results[name].own_protocol)
            ]
            measured = usable[-1].results[name] if usable else Measured.as_claimed(claimed)
            flags = in_order([*result.flags, *measured.flags])
            rows[name] = row = Standing(bundle, result, usable[-1] if usable else None, measured, flags)
            for verdict in usable:
                row.lower(verdict.results[name].fresh, None)
        if not bundle.manifest.secret_key and not all(row.verdict for row in rows.values()):
            self.unjudged.append(bundle.folder)
        return rows

    def _challenge(self, path: Path) -> tuple[Verdict | None, Standing, Challenge]:
        challenge = read_challenge(path)
        if not (rows := self._rows.get(challenge.entry)):
            raise InputError(f"its entry '{challenge.entry}' is not on the board")
        challenged = Challenged(path, challenge, next(iter(rows.values())).bundle)
        row, verdicts = rows[challenged.protocol.name], verdicts_on(self.workspace, challenged.digest)
        if verdicts and verdicts[-1].refusal:
            raise RefusedError(verdicts[-1].refusal)
        if not verdicts:
            row.unchecked.append(challenge)
            self.unjudged.append(path)
        return next((each for each in verdicts if not each.refusal), None), row, challenge
