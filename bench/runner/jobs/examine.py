"""Probing a model, and classifying the clean images."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from torch import Tensor

from bench.attacks.core.evasion import can_reject
from bench.attacks.core.traits import probe
from bench.attacks.core.tuning import batch_limit
from bench.config.models import ModelSpec
from bench.datasets.base import Dataset
from bench.datasets.files import FileImages
from bench.defenses.core.keys import count_keys
from bench.defenses.core.model import Model
from bench.defenses.core.seeding import seeded
from bench.errors import InputError
from bench.ids.content import describe
from bench.models.key_file import fingerprint
from bench.models.loader import ModelLoader, secret_of
from bench.models.outputs import model_id, sample_outputs
from bench.models.rejecting import is_blank
from bench.runner.addresses import clean_cell_id
from bench.runner.jobs.base import EXAMPLES, Job, pack_examples, spans
from bench.runner.jobs.measures import adjacent_correlation, seconds_per_image
from bench.runner.jobs.memory import within_memory
from bench.runner.judge import Judge
from bench.store.records import Chunk, ModelRecord, Provenance, Record

PROBE_IMAGES = 8
CORRELATION_IMAGES = 200
_LIBRARIES = ("torch", "torchvision", "timm", "adversarial-robustness-toolbox", "defense-bench")


@dataclass(frozen=True, kw_only=True, eq=False)
class ExamineJob(Job):
    title = "Clean images"

    address: str
    record: ModelRecord | None  # once the model has been probed
    earlier: int  # stored models at this address, which gave other outputs
    start: int
    stop: int
    chunk: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def ids(self) -> list[str]:
        return [self.address]

    def remainder(self, record: Record) -> "ExamineJob":
        if isinstance(record, ModelRecord):
            return replace(self, record=record)
        return replace(self, start=record.stop) if isinstance(record, Chunk) else self

    def work(self, loader: ModelLoader) -> Iterator[Record]:
        dataset, model = loader.dataset(self.spec), loader.model(self.spec)
        limit, record = batch_limit(dataset.shape, loader.device), self.record
        if not record:
            x, _ = dataset.test.take(0, PROBE_IMAGES, loader.device)
            traits = within_memory(lambda count: probe(model, x[:count]), PROBE_IMAGES)
            traits = replace(
                traits, rejects=within_memory(partial(probe_rejection, self.spec, model, dataset, x), PROBE_IMAGES)
            )
            provenance = within_memory(partial(self._provenance, loader, model), limit)
            curves = [checkpoint.curve() for checkpoint in loader.checkpoints(self.spec)]
            id = model_id(self.address, provenance.outputs, self.earlier)
            yield (record := ModelRecord(id=id, traits=traits, provenance=provenance, curves=curves))
        for start, stop in spans(self.start, self.stop, self.chunk):
            yield within_memory(partial(self._chunk, loader, model, record, start, stop), limit)

    def _chunk(
        self, loader: ModelLoader, model: Model, record: ModelRecord, start: int, stop: int, batch: int
    ) -> Chunk:
        dataset, traits = loader.dataset(self.spec), record.traits
        x, y = dataset.test.take(start, stop, loader.device)
        stream, classes = (self.spec.seed, start), len(dataset.classes)
        judge = Judge(
            model=model, random=traits.random, batch=batch, stream=stream, classes=classes, rejects=traits.rejects
        )
        outcomes, examples = judge.score(x, y), None if start else self._examples(model, judge, x, y)
        if certificates := judge.certify(x, y):
            names = _names(dataset, start, stop)
            outcomes["certificate"] = [each | {"image": name} for each, name in zip(certificates, names, strict=True)]
        cell = clean_cell_id(record.id, self.spec.seed, traits.random)
        return Chunk(cell=cell, start=start, stop=stop, trials=judge.trials, outcomes=outcomes, examples=examples)

    def _examples(self, model: Model, judge: Judge, x: Tensor, y: Tensor) -> bytes:
        x = x[:EXAMPLES]
        arrays = {"source": x, "labels": y, "predictions": judge.predictions(model, x)[0]}
        if not self.spec.origin.key_file:  # an image beside its transform gives the key away
            arrays["transformed"] = _transformed(model, x)
        return pack_examples(**arrays)

    def _provenance(self, loader: ModelLoader, model: Model, batch: int) -> Provenance:
        spec, dataset = self.spec, loader.dataset(self.spec)
        trained = not spec.origin.checkpoints
        keys = math.prod(count_keys(member.defense.key_space(dataset.shape)) for member in model.members)
        x, _ = dataset.test.take(0, CORRELATION_IMAGES, loader.device)
        correlation = {"source": adjacent_correlation(x)}
        if not spec.origin.key_file:  # three numbers are enough to single out a small key
            correlation["transformed"] = adjacent_correlation(_transformed(model, x))
        return Provenance(
            address=self.address,
            outputs=sample_outputs(loader, spec),
            checkpoints=loader.trained_weights(spec),
            defense=describe(spec.defense.instance),
            network=spec.network.label,
            recipe=describe(spec.recipe) if trained else None,
            training_images=len(dataset.train or ()) if trained else None,
            shape=dataset.shape,
            classes=dataset.classes,
            key_bits=math.log2(keys),
            key_file=fingerprint(secret_of(spec)) if spec.origin.key_file else None,
            device=torch.cuda.get_device_name(loader.device) if loader.device.type == "cuda" else "CPU",
            versions={name: version(name) for name in _LIBRARIES},
            correlation=correlation,
            inference_seconds=seconds_per_image(model, x[:batch]),
        )


def probe_rejection(spec: ModelSpec, model: Model, dataset: Dataset, x: Tensor, count: int) -> bool:
    """Blank outputs, as some models give for a rejected image, would pass for the first class."""
    with seeded(x.device, "rejects") as rng, torch.no_grad():
        noise = torch.rand(x.shape, generator=rng, device=x.device)
        images = torch.cat([x, x.lerp(noise, 0.2), noise, noise.round()])
        logits = torch.cat([model.logits(part.clone(), rng) for part in images.split(count)], 1)
    classes, blank = len(dataset.classes), is_blank(logits)
    if logits.shape[2] not in (classes, classes + 1):
        raise InputError(f"the model gives {logits.shape[2]} logits for {classes} classes; one more means 'reject'")
    if spec.network.rejects is None and classes > 2 and blank.any() and not blank.all():
        raise InputError(
            "the model gives some images the same output for every class; if that is a rejection, set `rejects` "
            "to 'blank' or use bench.reject in the defense's `logits`, and otherwise set `rejects` to 'never'"
        )
    return can_reject(model.defense, logits, classes)


def _names(dataset: Dataset, start: int, stop: int) -> list[str]:
    """How a user finds these test images in their own data."""
    if isinstance(images := dataset.test, FileImages):
        return ["/".join(Path(path).parts[-2:]) for path in images.paths[start:stop]]
    return [f"test image {index}" for index in dataset.test_index[start:stop]]


def _transformed(model: Model, x: Tensor) -> Tensor:
    with seeded(x.device, "examples") as rng, torch.no_grad():
        return model.keyed_form().members[0].preprocess(x.clone(), rng)
