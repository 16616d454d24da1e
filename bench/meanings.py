"""What each of a matrix's names stands for."""

from dataclasses import replace

from bench.identity import code_of, digest
from bench.jobs.preparation import step_identity
from bench.models.networks import network_identity
from bench.models.site import Site
from bench.registry.study import Study


def meanings_of(study: Study, site: Site) -> dict[str, str]:
    """A digest per name. Call it before any work: it also fixes the code of every plugin for the rest of the run."""
    meanings = {"the data set": site.dataset(study.subjects[0].spec).digest}
    for name, spec in {subject.name: subject.spec for subject in study.subjects}.items():
        defense = spec.defense.instance
        meanings[f"defense {name}"] = digest(defense, code_of(defense), network_identity(spec.network), spec.recipe)
    for name, threat in {trial.threat_name: trial.threat for trial in study.trials}.items():
        meanings[f"threat {name}"] = digest(replace(threat, eps=None))  # each row names its own eps
    for name, attack in {trial.name: trial.attack for trial in study.trials}.items():
        meanings[f"attack {name}"] = digest([step_identity(step.instance) for step in attack])
    return meanings
