"""The filters of a run: --defense, --threat and --attack."""

from collections.abc import Collection
from dataclasses import dataclass

from bench.errors import InputError, unknown
from bench.registry.study import Study, Subject, Trial


@dataclass(frozen=True)
class Selection:
    """The part of a matrix to run now. An empty list selects everything."""

    defenses: Collection[str] = ()
    threats: Collection[str] = ()
    attacks: Collection[str] = ()

    def check(self, study: Study) -> None:
        offered = {
            "defense": (self.defenses, {name for each in study.subjects for name in (each.name, each.entry)}),
            "threat": (self.threats, {trial.threat_name for trial in study.trials}),
            "attack": (self.attacks, {name for trial in study.trials for name in (trial.name, trial.entry)}),
        }
        for kind, (asked, known) in offered.items():
            for name in sorted(set(asked) - known):
                raise InputError(f"matrix {study.name}: {unknown(kind, name, known)}")
        if not any(self.includes(subject, trial) for subject in study.subjects for trial in study.trials):
            raise InputError(f"no cell of matrix {study.name} matches all of these filters")

    def includes(self, subject: Subject, trial: Trial) -> bool:
        pairs = (
            (self.defenses, {subject.name, subject.entry}),
            (self.threats, {trial.threat_name}),
            (self.attacks, {trial.name, trial.entry}),
        )
        return trial.covers(subject) and all(not asked or names & set(asked) for asked, names in pairs)
