"""Getting to know a trained model: its traits, its provenance and its outcomes on clean images."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from attacks.core.traits import Traits, probe
from attacks.core.tuning import batch_limit
from bench.identity import describe
from bench.jobs.base import EXAMPLES, Job, pack_examples, spans
from bench.jobs.measures import adjacent_correlation, seconds_per_image
from bench.jobs.memory import within_memory
from bench.judge import Judge
from bench.models.key_file import fingerprint
from bench.models.site import Site
from bench.store.records import Chunk, ModelRecord, Record
from defenses.core.keys import count_keys
from defenses.core.model import Model
from defenses.core.seeding import seeded

PROBE_IMAGES = 8
CORRELATION_IMAGES = 200


@dataclass(frozen=True, kw_only=True, eq=False)
class ExamineJob(Job):
    model: str
    traits: Traits | None  # if they are known already
    cell: str
    start: int
    stop: int
    chunk: int

    @property
    def size(self) -> int:
        return self.stop - self.start + (not self.traits)

    @property
    def ids(self) -> list[str]:
        return [self.model]

    def remainder(self, record: Record) -> "ExamineJob":
        if isinstance(record, ModelRecord):
            return replace(self, traits=Traits(**record.traits))
        return replace(self, start=record.stop) if isinstance(record, Chunk) else self

    def work(self, site: Site) -> Iterator[Record]:
        dataset, model = site.dataset(self.spec), site.model(self.spec)
        limit, (x, _) = batch_limit(dataset.shape, site.device), dataset.test.take(0, PROBE_IMAGES, site.device)
        traits = self.traits or within_memory(lambda count: probe(model, x[:count]), PROBE_IMAGES)
        if not self.traits:
            curves = [checkpoint.curve() for checkpoint in site.checkpoints(self.spec)]
            provenance = self._provenance(site, model) | within_memory(partial(self._measures, site, model), limit)
            yield ModelRecord(id=self.model, traits=asdict(traits), provenance=provenance, curves=curves)
        for start, stop in spans(self.start, self.stop, self.chunk):
            yield within_memory(partial(self._chunk, site, model, traits, start, stop), limit)

    def _chunk(self, site: Site, model: Model, traits: Traits, start: int, stop: int, batch: int) -> Chunk:
        x, y = site.dataset(self.spec).test.take(start, stop, site.device)
        judge = Judge(model=model, random=traits.random, batch=batch, stream=(self.spec.seed, start))
        outcomes, examples = judge.score(x, y), None if start else self._examples(model, judge, x, y)
        return Chunk(cell=self.cell, start=start, stop=stop, trials=judge.trials, outcomes=outcomes, examples=examples)

    def _examples(self, model: Model, judge: Judge, x: Tensor, y: Tensor) -> bytes:
        x = x[:EXAMPLES]
        arrays = {"source": x, "labels": y, "predictions": judge.predictions(model, x)[0]}
        if not self.spec.origin.key_file:  # an image beside its transform gives the key away
            arrays["transformed"] = _transformed(model, x)
        return pack_examples(**arrays)

    def _measures(self, site: Site, model: Model, batch: int) -> dict[str, Any]:
        dataset = site.dataset(self.spec)
        x, _ = dataset.test.take(0, CORRELATION_IMAGES, site.device)
        correlation = {"source": adjacent_correlation(x)}
        if not self.spec.origin.key_file:  # three numbers are enough to single out a small key
            correlation["transformed"] = adjacent_correlation(_transformed(model, x))
        return {"correlation": correlation, "inference_seconds": seconds_per_image(model, x[:batch])}

    def _provenance(self, site: Site, model: Model) -> dict[str, Any]:
        spec, dataset = self.spec, site.dataset(self.spec)
        defense, trained = spec.defense.instance, not spec.origin.checkpoints
        keys = math.prod(count_keys(member.defense.key_space(dataset.shape)) for member in model.members)
        return {
            "defense": describe(defense),
            "network": spec.network.network.rpartition(":")[2],
            "recipe": describe(spec.recipe) if trained else None,
            "training_images": len(dataset.train or ()) if trained else None,
            "shape": dataset.shape,
            "classes": dataset.classes,
            "key_bits": math.log2(keys),
            "key_file": fingerprint(spec.secret) if spec.origin.key_file else None,
            "device": torch.cuda.get_device_name(site.device) if site.device.type == "cuda" else "CPU",
            "versions": {"torch": str(torch.__version__), "defense-bench": version("defense-bench")},
        }


def _transformed(model: Model, x: Tensor) -> Tensor:
    with seeded(x.device, "examples") as rng, torch.no_grad():
        return model.keyed_form().members[0].preprocess(x.clone(), rng)
