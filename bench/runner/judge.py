"""The judge: only it decides whether an attack worked. It runs the untouched float32 model, on draws of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from bench.attacks.core.ball import Ball, per_image
from bench.attacks.core.evasion import as_ordinary, folded
from bench.attacks.core.losses import margin
from bench.defenses.core.certificate import Certificate
from bench.defenses.core.gradients import without_masks
from bench.defenses.core.model import Model
from bench.defenses.core.rejection import REJECTED, is_rejection
from bench.defenses.core.seeding import seeded
from bench.defenses.core.speedups import float32_math
from bench.observations import Notes

FRESH_DRAWS = 20  # a random defense's reported correctness
SELECTION_DRAWS = 20  # other draws, on which the strongest candidate is chosen: choosing on the same would flatter it
# An image that is right once in thirty is wrong on all of those draws half of the time, and would be attacked no more.
CONFIRMING_DRAWS = 80

Outcomes = dict[str, list[Any]]  # a name, and one value per image


class InvalidImagesError(Exception):
    """An attack returned something that is not a permitted image."""


@dataclass(frozen=True, kw_only=True)
class Judge:
    """Scores one chunk. Clean and attacked images meet the same draws, so an idle attack scores nothing."""

    results_version: ClassVar[int] = 1

    model: Model
    random: bool
    batch: int
    stream: tuple[object, ...]
    classes: int | None = None  # by which a last logit is known to stand for a rejection
    rejects: bool = False

    @property
    def trials(self) -> int:
        return FRESH_DRAWS if self.random else 1

    def predictions(self, model: Model, x: Tensor, draws: int = 1) -> Tensor:
        """Labels, as (draws, images). A rejection is `REJECTED`."""
        return self._decide(model, self._logits(model, x, draws, "fresh"))

    def score(self, x: Tensor, y: Tensor, targets: Tensor | None = None, attacked: bool = False) -> Outcomes:
        """`margin` only tells a suite which images are worth more effort."""
        draws = self._logits(self.model, x, self.trials, "fresh")
        predictions = self._decide(self.model, draws)
        outcomes: Outcomes = {"hits": _count(is_hit(predictions, y, attacked))}
        if self.random:
            outcomes["selection"], draws = self.selection(x, y)
        if self.rejects and self.classes:
            if attacked:
                draws = [as_ordinary(each, self.model.defense.vote(each), y, self.classes, folded)[0] for each in draws]
            else:
                draws, outcomes["rejected"] = [each[..., : self.classes] for each in draws], _count(predictions < 0)
        if targets is not None:
            outcomes["on_target"] = _count(predictions == targets)
        margins = torch.stack([margin(without_masks(member), y) for logits in draws for member in logits]).mean(0)
        return outcomes | {"margin": [float(f"{value:.4g}") for value in margins.nan_to_num().tolist()]}

    def selection(self, x: Tensor, y: Tensor) -> tuple[list[float], list[Tensor]]:
        """How often in `SELECTION_DRAWS` each image fails to fool a random model, and the logits of those draws.

        A count of 0 is final, so such an image gets confirming draws until it fails. Its count is then a fraction.
        """
        draws = self._logits(self.model, x, SELECTION_DRAWS, "selection")
        counts = is_hit(self._decide(self.model, draws), y).sum(0).float()
        for rounds, start in enumerate(range(0, CONFIRMING_DRAWS, SELECTION_DRAWS), 2):
            if not (fools := counts == 0).any():
                break
            more = self._logits(self.model, x[fools], SELECTION_DRAWS, f"confirming {start}")
            counts[fools] = is_hit(self._decide(self.model, more), y[fools]).sum(0) / rounds
        return counts.tolist(), draws

    def certify(self, x: Tensor, y: Tensor) -> list[dict[str, Any]]:
        """The defense's certificate for each image, if it gives any. Its radius is None unless the label is right."""
        found = []
        with seeded(x.device, "judge", "certify", *self.stream) as rng, torch.no_grad(), float32_math():
            for part, labels in zip(x.split(self.batch), y.split(self.batch), strict=True):
                if (certificate := self.model.defense.certify(self.model, part.clone(), rng)) is None:
                    return []
                if not isinstance(certificate, Certificate) or len(certificate.labels) != len(part):
                    raise TypeError("certify must return a bench.Certificate with a label and a radius for each image")
                right = (certificate.labels.to(labels) == labels) & (certificate.radius.to(part) >= 0)
                kind = {"norm": certificate.norm, "confidence": float(certificate.confidence)}
                pairs = zip(
                    certificate.radius.double().clamp_max(part[0].numel()).tolist(), right.tolist(), strict=True
                )
                found += [{"radius": radius if is_right else None, **kind} for radius, is_right in pairs]
        return found

    def _decide(self, model: Model, draws: list[Tensor]) -> Tensor:
        labels = torch.stack([model.defense.vote(logits) for logits in draws])
        if self.classes is None:
            return labels
        rejected = is_rejection(labels, self.classes)
        if model is self.model and not self.rejects and rejected.any():  # no attack has tried to evade it
            raise ValueError("the vote abstained, which it never did when probed; reject with bench.reject in `logits`")
        return labels.masked_fill(rejected, REJECTED)

    def _logits(self, model: Model, x: Tensor, draws: int, purpose: str) -> list[Tensor]:
        with seeded(x.device, "judge", purpose, *self.stream) as rng, torch.no_grad(), float32_math():
            parts = x.split(self.batch)
            found = [torch.cat([model.logits(part.clone(), rng) for part in parts], dim=1) for _ in range(draws)]
        if any(logits.isnan().any() or logits.isposinf().any() for logits in found):
            raise FloatingPointError(
                "the model's output is not finite; if that is how it rejects, set `rejects` to 'blank'"
            )
        return found

    def admit(self, x: Tensor, proposed: object, ball: Ball, minimum_norm: bool) -> Tensor:
        """The attack's images, if they are images that the threat permits."""
        if not isinstance(proposed, Tensor) or proposed.shape != x.shape or not proposed.is_floating_point():
            found = f"{proposed.dtype} {tuple(proposed.shape)}" if isinstance(proposed, Tensor) else type(proposed)
            raise InvalidImagesError(f"expected float images of shape {tuple(x.shape)}, and got {found}")
        images = proposed.detach().to(x).contiguous()
        if not images.isfinite().all():
            raise InvalidImagesError("the images hold NaN or infinity")
        if images.min() < 0 or images.max() > 1:
            raise InvalidImagesError(f"the images span {images.min():.6g} to {images.max():.6g}, outside [0, 1]")
        distance = ball.distance(x, images)
        if not minimum_norm and not ball.contains(distance).all():
            raise InvalidImagesError(f"an image moved {distance.max():.6g} in {ball.norm}, past eps {ball.radius:.6g}")
        return images

    def score_minimum_norm(self, x: Tensor, y: Tensor, images: Tensor, ball: Ball, targets: Tensor | None) -> Outcomes:
        """Every success keeps its distance, but counts only inside the ball."""
        distance = ball.distance(x, images)
        anywhere = self.score(images, y, targets, attacked=True)
        inside = ball.contains(distance)
        counted = torch.where(per_image(inside), images, x)
        outcomes = anywhere if inside.all() else self.score(counted, y, targets, attacked=True)
        counts = anywhere["on_target"] if targets is not None else [self.trials - hits for hits in anywhere["hits"]]
        pairs = zip(distance.tolist(), counts, strict=True)
        return outcomes | {"distance": [value if 2 * wins >= self.trials else None for value, wins in pairs]}

    def score_models(self, models: Sequence[Model], x: Tensor, y: Tensor) -> tuple[Outcomes, list[int]]:
        """For an attack that yields keys or weights: probes of its models, and how often each was right.

        The attacker's weights are run behind each of the attacker's keys, behind the owner's key and on plain images.
        A match is a prediction that equals the plain one (thesis, equation 5.2). All keys add to the same counts.
        """
        first, keyed = models[0], any(member.key for member in self.model.members)
        plain = self.predictions(first.undefended(), x) if keyed else y
        hits, matches, per_model = torch.zeros_like(y), torch.zeros_like(y), []
        for model in models:
            predictions = self.predictions(model.keyed_form(), x, self.trials)
            right = (predictions == y).sum(0)
            hits += right
            matches += (predictions == plain).sum(0)
            per_model.append(right.sum())
        outcomes = {"hits": hits.tolist()}
        if keyed:
            outcomes |= {"matches": matches.tolist(), "plain_hits": _count(plain == y)}
            if _architecture(first) == _architecture(self.model):
                behind_owner = self.model.keyed_form().with_networks(member.network for member in first.members)
                owner = self.predictions(behind_owner, x)
                outcomes |= {"owner_hits": _count(owner == y), "owner_matches": _count(owner == plain)}
        return outcomes, torch.stack(per_model).tolist()

    def compare_keys(self, guess: Model) -> Notes:
        """How many entries the owner's key has, and how many of them the attacker's key shares."""
        equal = [
            guessed.key[name] == values
            for member, guessed in zip(self.model.members, guess.members, strict=False)
            for name, values in member.key.items()
            if name in guessed.key and guessed.key[name].shape == values.shape and not values.is_floating_point()
        ]
        return Notes(key_entries=sum(map(torch.numel, equal)), key_entries_right=sum(int(part.sum()) for part in equal))


def _architecture(model: Model) -> list[list[str]]:
    return [list(member.network.state_dict()) for member in model.members]


def is_hit(predictions: Tensor, y: Tensor, attacked: bool = True) -> Tensor:
    """A rejection is a miss on a clean image. On an attacked one it is a hit, since the attack has not won."""
    return (predictions == y) | (attacked & (predictions == REJECTED))


def _count(correct: Tensor) -> list[int]:
    return correct.sum(0).tolist()
