"""Defenses that are added to a trained network."""

from tests.bench.tiny import Tiny

TEST_TIME = """
@dataclass(frozen=True)
class Inverted(Defense):
    test_time = True

    def transform(self, x, key, rng):
        return 1 - x

@dataclass(frozen=True)
class OwnLoss(Inverted):
    def loss(self, classifier, x, y, rng):
        return torch.nn.functional.cross_entropy(classifier(x, rng), y)
"""


def test_a_test_time_defense_runs_on_the_undefended_weights_unless_it_has_a_loss(tmp_path):
    study = Tiny(tmp_path)
    study.plugins(TEST_TIME)
    study.add("defenses", added={"use": "./plugins.py:Inverted"}, own={"use": "./plugins.py:OwnLoss"})
    study.plan(defenses=["standard", "added", "own"])
    clean = study.run().groupby("defense")["clean_acc"].first()
    assert len(list(study.workspace().checkpoints.glob("*.safetensors"))) == 2
    assert clean["added"] < 25 and min(clean["standard"], clean["own"]) > 75
