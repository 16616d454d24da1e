"""A packed model before the judge, on a protocol's images. Making one runs the bundle's code."""

import secrets
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.attacks.core.traits import probe
from bench.board.bundle import MODEL_FILE, MODEL_FOLDER, Bundle
from bench.board.model_files import read_model
from bench.board.submissions import RefusedError, printable
from bench.board.verdicts import Judged
from bench.config.catalog import Registry
from bench.config.document import Place
from bench.config.models import ModelSpec
from bench.config.protocols import Protocol
from bench.defenses.core.gradients import without_masks
from bench.defenses.core.parts import CPU
from bench.defenses.core.seeding import seeded
from bench.defenses.core.speedups import float32_math
from bench.errors import InputError
from bench.models.loader import ModelLoader
from bench.runner.jobs.base import PLUGIN_ERRORS, explain
from bench.runner.jobs.examine import PROBE_IMAGES, probe_rejection
from bench.runner.jobs.memory import within_memory
from bench.runner.judge import InvalidImagesError, Judge, is_hit
from bench.runner.run import validate_model
from bench.scoring.rows import FAILED, Row
from bench.scoring.table import Results
from bench.store.database import Store
from bench.workspace import Workspace

Draws = NDArray[np.bool_]  # (draws, images)

# The same on every machine. It is small since a defense may make one draw for a whole batch.
_BATCH = 10
# Another device's rounding moves a logit by about 1e-6 of the largest. These are a hundred times that.
_TIE, _JITTER, _JITTERS = 1e-4, 1e-4, 16
_LAST_BIT = 2**-24  # of a float32 below 1


def worst_case(workspace: Workspace, matrix: str, threat: str) -> Row:
    """Of a matrix with one model. The attacks of that threat must have finished."""
    rows = [row for row in Results.read(Store(workspace.database), matrix).rows if row.entry.threat == threat]
    for row in rows:
        if row.status == FAILED or (row.n < row.entry.samples and not row.is_worst_case):
            raise InputError(f"{row.entry.attack} did not finish under {threat}: {row.reason or row.status}")
    return next(row for row in rows if row.is_worst_case)


class JudgedModel:
    def __init__(self, spec: ModelSpec, loader: ModelLoader, protocol: Protocol) -> None:
        self.spec, self.loader, self.protocol = spec, loader, protocol
        validate_model(spec, loader)
        dataset = loader.dataset(spec)
        if protocol.images_hash(dataset) != protocol.sha256:
            raise RefusedError(f"its images are not those of the data set '{printable(protocol.dataset)}' here")
        self.index, self.classes = dataset.test_index[: protocol.samples], len(dataset.classes)
        self.x, self.y = dataset.test.take(0, protocol.samples, CPU)
        self.model = model = loader.model(spec)
        x = dataset.test.take(0, PROBE_IMAGES, loader.device)[0]
        traits = within_memory(lambda count: probe(model, x[:count]), PROBE_IMAGES)
        rejects = within_memory(partial(probe_rejection, spec, model, dataset, x), PROBE_IMAGES)
        self.traits, self.everything = replace(traits, rejects=rejects), np.arange(protocol.samples)
        self._stream = secrets.token_hex(16)  # draws that no submitter could have fitted images to
        self.trials = self._judge(_BATCH).trials

    def clean(self) -> Draws:
        return self._counted(self.x, self.everything, attacked=False)

    def unfooled(self, images: Tensor, positions: NDArray[np.int64]) -> Draws:
        return self._counted(images, positions, attacked=True)

    def admit(self, images: NDArray[np.float32], positions: NDArray[np.int64]) -> Tensor:
        """The images, if the threat permits them."""
        x, proposed = self.x[positions], torch.from_numpy(images)
        if proposed.shape == x.shape:  # a GPU divides by 255 otherwise, which L0 would count as a change to every value
            proposed = torch.where((proposed - x).abs() <= _LAST_BIT, x, proposed)
        try:
            return self._judge(_BATCH).admit(x, proposed, self.protocol.threat.ball, minimum_norm=False)
        except InvalidImagesError as error:
            raise RefusedError(f"the threat does not permit its images: {error}") from None

    def judged(self, images: Tensor, positions: NDArray[np.int64], unfooled: Draws | None = None) -> Judged:
        counts = (self.unfooled(images, positions) if unfooled is None else unfooled).sum(0).tolist()
        others = self._selection(images, positions) if self.traits.random else counts
        return Judged(positions=positions.tolist(), unfooled=counts, selection=others)

    def is_borderline(self, image: Tensor) -> bool:
        """Whether rounding could change the answer: the best two logits all but tie, or the least noise changes it."""
        device = self.loader.device
        with seeded(device, "borderline") as rng, torch.no_grad(), float32_math():
            logits = without_masks(self.model.logits(image[None].to(device).clone(), rng)[:, 0])
            noise = torch.randn((_JITTERS, *image.shape), generator=rng, device=device).sign().cpu()
        best, second = logits.topk(2).values.T
        if (best - second <= _TIE * logits[:, : self.classes].abs().amax(1)).any():
            return True
        return len(self._predictions(torch.cat([image[None], (image + _JITTER * noise).clamp(0, 1)])).unique()) > 1

    def _counted(self, images: Tensor, positions: NDArray[np.int64], attacked: bool) -> Draws:
        return is_hit(self._predictions(images), self.y[positions], attacked).numpy()

    def _selection(self, images: Tensor, positions: NDArray[np.int64]) -> list[float]:
        x, y = images.to(self.loader.device), self.y[positions].to(self.loader.device)
        return within_memory(lambda batch: self._judge(batch).selection(x, y)[0], _BATCH)

    def _predictions(self, images: Tensor) -> Tensor:
        x = images.to(self.loader.device)
        return within_memory(lambda batch: self._judge(batch).predictions(self.model, x, self.trials).cpu(), _BATCH)

    def _judge(self, batch: int) -> Judge:
        return Judge(
            model=self.model,
            random=self.traits.random,
            batch=batch,
            stream=(self._stream,),
            classes=self.classes,
            rejects=self.traits.rejects,
        )


@dataclass(frozen=True)
class UnpackedModel:
    folder: Path  # laid out as a bundle
    seed: int
    own_registry: Path | None  # of whoever judges it
    loader: ModelLoader

    def under(self, protocol: Protocol, is_known: bool) -> JudgedModel:
        """A known protocol's data set is never the bundle's."""
        where = Place(self.folder / MODEL_FILE)
        has_data = not is_known and protocol.dataset in Registry(where.file).own.get("datasets", ())
        source = protocol.source(Registry(where.file if has_data else self.own_registry), where)
        source.instance  # noqa: B018 (built now, since opening another registry forgets this one's modules)
        return JudgedModel(read_model(Registry(where.file), where, source, self.seed), self.loader, protocol)


@contextmanager
def running(folder: Path, seed: int, workspace: Workspace, device: torch.device) -> Iterator[UnpackedModel]:
    """From its own folder and with results of its own, so that nothing stored here can answer for it."""
    with TemporaryDirectory() as scratch, chdir(folder / MODEL_FOLDER):
        loader = ModelLoader(Workspace(Path(scratch), workspace.data, None), device)
        try:
            yield UnpackedModel(folder, seed, workspace.registry, loader)
        except (InputError, RefusedError):
            raise
        except PLUGIN_ERRORS as error:  # sys.exit(0) must not pass for a confirmation
            raise InputError(f"the packed model does not run: {explain(error)}") from None


@contextmanager
def unpacked(bundle: Bundle, workspace: Workspace, device: torch.device) -> Iterator[UnpackedModel]:
    with TemporaryDirectory() as scratch:
        bundle.copy_to(copy := Path(scratch).resolve())
        with running(copy, bundle.manifest.seed, workspace, device) as model:
            yield model
