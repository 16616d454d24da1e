"""What a cell is filed under, and what each of a matrix's names stands for."""

from collections import defaultdict
from dataclasses import replace

from bench.attacks.core.steps import Chain, Perturb, Step, grants_used
from bench.attacks.core.threat import Threat
from bench.attacks.core.view import Setting
from bench.config.matrix import ResolvedMatrix
from bench.config.models import ModelSpec
from bench.defenses.core.modules import held
from bench.defenses.core.speedups import is_plain_float32
from bench.ids.content import digest
from bench.models.loader import ModelLoader
from bench.runner.judge import CONFIRMING_DRAWS, Judge


def clean_cell_id(model: str, seed: int, is_random: bool) -> str:
    return digest("clean", model, seed, Judge.results_version, *[CONFIRMING_DRAWS] * is_random)


def chain_address(loader: ModelLoader, spec: ModelSpec, chain: Chain) -> list[object]:
    """The hardware is no part of it. Asking for plain float32 is, or the stored results would answer."""
    trains = any(getattr(step, "gives", ()) for step in chain)
    return [*map(loader.ids.plugin, chain), spec.recipe if trains else None, is_plain_float32()]


def threat_address(chain: Chain, setting: Setting, threat: Threat) -> list[object]:
    """Only what the chain uses of the threat, so that threats which agree on that share their results."""
    used = grants_used(chain, setting, threat)
    return [
        used,
        (threat.ball, threat.image) if isinstance(chain[-1], Perturb) else None,
        threat.budget(setting.traits.keyed) if used & {"scores", "labels"} else None,
    ]


def config_hashes(matrix: ResolvedMatrix, loader: ModelLoader) -> dict[str, str]:
    """A digest per name. Call it before any work: it also fixes the code of every plugin for the rest of the run."""
    hashes = {}
    for model in matrix.models:
        hashes[f"defense {model.name}"] = digest(loader.definition(model.spec), model.spec.recipe)
    meanings = defaultdict(set)  # a protocol's `auto` and the matrix's own go by one name
    for attack in {(attack.threat_name, attack.name): attack for attack in matrix.attacks}.values():
        hashes[f"threat {attack.threat_name}"] = digest(replace(attack.threat, eps=None))  # each row names its eps
        steps = [step.instance for step in attack.attack]
        code = [loader.ids.users_code(type(step).__module__, True) for step in held(steps, Step)]  # and its stages
        meanings[f"attack {attack.name}"].add(digest(steps, code, is_plain_float32()))
    hashes |= {name: "+".join(sorted(digests)) for name, digests in meanings.items()}
    return hashes
