"""Writing a bundle from a matrix's model."""

import json
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from rich.console import Console

from bench.api.matrices import Request, plain_float32
from bench.attacks.core.steps import Perturb, Suite
from bench.board.bundle import (
    MANIFEST,
    MODEL_FILE,
    MODEL_FOLDER,
    Bundle,
    Manifest,
    Outcomes,
    Result,
    describe_file,
    images_file,
    outcomes_file,
    read_json,
)
from bench.board.judging import running, worst_case
from bench.board.model_files import ModelFiles, used_files
from bench.board.submissions import ENTRY_FILE, MAX_CHARACTERS, check_folder, check_size, is_web_address
from bench.config.catalog import SHIPPED, Registry
from bench.config.matrix import AttackEntry, ModelEntry, ResolvedMatrix, protocol_attack
from bench.config.models import TIMM, ModelSpec
from bench.config.protocols import Protocol
from bench.errors import InputError, unknown
from bench.files import needing_space, write_whole
from bench.ids.opened import noting_opened_files
from bench.models.loader import ModelLoader
from bench.models.outputs import Outputs, same_outputs, sample_outputs
from bench.runner.run import run_matrix, validate_model
from bench.runner.selection import Selection
from bench.scoring.adversarial import strongest_images
from bench.scoring.rows import Row
from bench.store.candidates import CandidateFiles
from bench.store.database import Store

_DESCRIPTION = """\
# What the board says about this entry. Fill in what applies; editing it needs no new `bench pack`.
name: {name}
authors:
paper:  # its title; put it in quotes if it holds a colon
url:  # of the paper or its code
venue:  # with the year
architecture: {architecture}
extra_data: {extra_data}  # true if more than the training split went into it, pretraining and generated images included
"""


@dataclass(frozen=True, kw_only=True)
class Packing:
    request: Request
    defense: str
    folder: Path
    seed: int | None = None
    weights_urls: Sequence[str] = ()
    with_data: bool = True
    console: Console

    def run(self) -> Bundle:
        """The folder changes only once the whole bundle has been written, and its model has been run from there."""
        workspace, folder = self.request.workspace, self.folder.resolve()
        earlier: list[str] = []
        if folder.exists() and any(folder.iterdir()):
            if not (folder / MANIFEST).is_file():
                raise InputError(f"{self.folder} holds other files; name a new folder, or a bundle to replace")
            check_folder(folder)
            earlier = list(read_json(Manifest, folder / MANIFEST).files)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".", dir=folder.parent) as scratch, needing_space(folder):
            self._write(staged := Path(scratch))
            bundle = Bundle.read(staged, Registry(workspace.registry))
            for name in earlier:
                (folder / name).unlink(missing_ok=True)
            if (folder / ENTRY_FILE).exists():
                (staged / ENTRY_FILE).unlink()
            for path in [path for path in staged.rglob("*") if path.is_file()]:
                (target := folder / path.relative_to(staged)).parent.mkdir(parents=True, exist_ok=True)
                path.replace(target)
        return replace(bundle, folder=folder)

    @property
    def _say(self) -> Callable[[str], None]:
        return partial(self.console.print, markup=False, highlight=False, soft_wrap=True)

    def _write(self, target: Path) -> None:
        workspace = self.request.workspace
        with plain_float32(self.request.float32), noting_opened_files(workspace.opened):
            matrix, loader, selection = self.request.resolve()
            selection.check(matrix)
            stored = Store(workspace.database).find_matrix(matrix.name) if workspace.database.exists() else None
            if stored and not stored.shows_images:
                raise InputError(
                    f"{matrix.name} is set to --no-images, and a bundle shows the test images; "
                    f"if they may be published, first run `bench report --matrix {matrix.name} --images`"
                )
            model = self._model(matrix, loader)
            spec, protocols = model.spec, self._protocols(matrix, model, loader, selection)
            rows = self._attack(matrix, model, loader, protocols)
            outputs = sample_outputs(loader, spec)
        is_own_data = any(spec.dataset.entry.at(key).file != SHIPPED for key in spec.dataset.entry.without("order"))
        with_data = self.with_data and is_own_data and not spec.origin.key_file
        files = ModelFiles(spec, loader, matrix.dataset if with_data else None)
        urls = self._urls(files)
        self._copy(files, target)
        if spec.origin.key_file:
            self._say(
                f"{model.name} has a key_file, which its weights and adversarial images would give away. The bundle "
                "holds neither, and so stays self-reported. To be verified, pack it with the public key."
            )
            outcomes = {each: _stored_outcomes(row, each, spec, loader) for each, row in rows.items()}
        else:
            outcomes = dict(self._judged_outcomes(rows, target, spec, loader, outputs))
        for protocol, each in outcomes.items():
            write_whole(target / outcomes_file(protocol), each.model_dump_json().encode())
        packed = [f"{MODEL_FOLDER}/{name}" for name in files.files()]
        packed += [MODEL_FILE, *map(outcomes_file, rows), *(() if spec.origin.key_file else map(images_file, rows))]
        manifest = Manifest(
            seed=spec.seed,
            secret_key=bool(spec.origin.key_file),
            versions={name: version(name) for name in ("defense-bench", "torch", "torchvision", "timm")},
            results=tuple(Result(protocol=each, flags=row.flags) for each, row in rows.items()),
            files={name: describe_file(target / name, urls.get(name)) for name in sorted(packed)},
        )
        for path in [path for path in target.rglob("*") if path.is_file()]:
            if (name := path.relative_to(target).as_posix()) not in manifest.files or name in urls:
                path.unlink()  # also what the model wrote while it ran
        write_whole(target / MANIFEST, manifest.model_dump_json(indent=1).encode())
        write_whole(target / ENTRY_FILE, _description(model).encode())
        write_whole(target / ".gitattributes", b"* -text\n")  # or Git may change line ends, and with them the hashes

    def _model(self, matrix: ResolvedMatrix, loader: ModelLoader) -> ModelEntry:
        named = [model for model in matrix.models if self.defense in (model.name, model.entry)]
        if len(names := list(dict.fromkeys(model.name for model in named))) != 1:
            others = unknown("defense", self.defense, (model.name for model in matrix.models))
            raise InputError(f"matrix {matrix.name}: " + (f"name one of {', '.join(names)}" if names else others))
        model = next((model for model in named if self.seed in (None, model.spec.seed)), None)
        if not model:
            raise InputError(f"matrix {matrix.name} has no seed {self.seed}")
        validate_model(model.spec, loader)
        if not all(checkpoint.exists for checkpoint in loader.checkpoints(model.spec)):
            raise InputError(f"{model.name} has not been trained; run the matrix first, with the same --out and --set")
        return model

    def _protocols(
        self, matrix: ResolvedMatrix, model: ModelEntry, loader: ModelLoader, selection: Selection
    ) -> list[Protocol]:
        dataset = loader.dataset(model.spec)
        if matrix.protocols and self.request.samples:
            raise InputError("a protocol fixes its images; leave --samples out")
        if matrix.protocols:
            found = [each for each in matrix.protocols if selection.includes(model, protocol_attack(each))]
        else:
            self._say("The matrix names no protocol, so its own settings are packed; see --protocol.")
            attacks = [each for each in matrix.attacks if selection.includes(model, each) and _makes_images(each)]
            found = list(_own_protocols(matrix.dataset, attacks, model.spec, len(dataset.test)))
        if not found:
            raise InputError("nothing to pack: that takes a protocol, or a threat with an eps on source images")
        for protocol in found:
            protocol.check_images(dataset)
        return [replace(each, sha256=each.images_hash(dataset)) for each in found]

    def _attack(
        self, matrix: ResolvedMatrix, model: ModelEntry, loader: ModelLoader, protocols: list[Protocol]
    ) -> dict[Protocol, Row]:
        """Each protocol's `auto`, and every attack of the matrix that its attacker could make."""
        keyed, attacks = loader.is_keyed(model.spec), {each: protocol_attack(each, "packed ") for each in protocols}
        others = []
        for attack in (each for each in matrix.attacks if each.covers(model) and _makes_images(each)):
            threat = attack.threat
            counting = (each for each in protocols if each.threat.ball == threat.ball)
            if counts := [each.samples for each in counting if threat.grants(keyed) <= each.threat.grants(keyed)]:
                others.append(replace(attack, samples=min(attack.samples, *counts)))
        part = replace(matrix, name=f"{matrix.name}@pack-{model.name}", presentation={}, models=(model,))
        part, saving = replace(part, attacks=(*attacks.values(), *others)), [model] * (not model.spec.origin.key_file)
        with closing(self.request.executor(loader, self.console)) as executor:
            name, _ = run_matrix(part, loader, Selection(), executor, self.console, saving=saving)
        return {each: worst_case(loader.workspace, name, attack.threat_name) for each, attack in attacks.items()}

    def _urls(self, files: ModelFiles) -> dict[str, str]:
        if not self.weights_urls:
            return {}
        weights = [] if files.spec.origin.key_file else files.weights
        if len(self.weights_urls) != len(weights) or not all(map(is_web_address, self.weights_urls)):
            raise InputError(f"--weights-url takes an https:// address for each of its {len(weights)} packed weights")
        for path, url in zip(weights, self.weights_urls, strict=True):
            self._say(f"{url} must serve {path}.")
        return dict(zip((f"{MODEL_FOLDER}/{files.places[path]}" for path in weights), self.weights_urls, strict=True))

    def _copy(self, files: ModelFiles, target: Path) -> None:
        paths = files.files()
        check_size(self.folder, sum(path.stat().st_size for path in paths.values()), len(paths))
        for name, path in paths.items():
            (copy := target / MODEL_FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
        write_whole(target / MODEL_FILE, files.registry_text().encode())

    def _judged_outcomes(
        self, rows: dict[Protocol, Row], target: Path, spec: ModelSpec, loader: ModelLoader, outputs: Outputs
    ) -> Iterator[tuple[Protocol, Outcomes]]:
        """Of the model as it is packed. A random one's stored draws are not used: the images were chosen on them."""
        with running(target, spec.seed, loader.workspace, loader.device) as packed:
            for protocol, row in rows.items():
                with noting_opened_files(packed.loader.workspace.opened):
                    model = packed.under(protocol, is_known=False)
                    if not same_outputs(outputs, sample_outputs(packed.loader, model.spec)):
                        raise InputError(
                            "loaded from the bundle, the model gives other outputs; keep all that it learns or draws "
                            "when it is built in its state_dict, and name the files that it reads as parameters"
                        )
                found = strongest_images(row, CandidateFiles(loader.workspace.candidates), protocol.samples)
                (path := target / images_file(protocol)).parent.mkdir(exist_ok=True)
                images = model.admit(found.images, model.everything)
                np.savez(path, allow_pickle=False, index=found.index, images=images.numpy())
                unfooled = model.unfooled(images, model.everything)
                counts = {"clean": model.clean().sum(0).tolist(), "attacked": unfooled.sum(0).tolist()}
                index, labels = model.index.tolist(), model.y.tolist()
                yield protocol, Outcomes(trials=model.trials, index=index, labels=labels, **counts)
            for path in sorted(used_files(model.spec, packed.loader)):
                if not path.is_relative_to(target):
                    self._say(f"Warning: the model reads {path}, which is outside the bundle. Others may lack it.")


def _makes_images(attack: AttackEntry) -> bool:
    is_bounded = attack.threat.eps is not None and attack.threat.image == "source"
    return is_bounded and isinstance(attack.attack[-1].instance, Perturb | Suite)


def _own_protocols(dataset: str, attacks: list[AttackEntry], spec: ModelSpec, images: int) -> Iterator[Protocol]:
    """One for each threat and eps. Its `auto` is at full effort, however the matrix shortens its own."""
    boards = dict.fromkeys((attack.threat_name, attack.threat) for attack in attacks)
    for name, threat in boards:
        own = [attack for attack in attacks if (attack.threat_name, attack.threat) == (name, threat)]
        suites = [attack for attack in own if isinstance(attack.attack[-1].instance, Suite)]
        is_swept = sum(other == name for other, _ in boards) > 1
        yield Protocol(
            name=re.sub(r"^\W|[^\w.+-]", "_", name[:80], flags=re.ASCII) + f"-{threat.eps:.6g}" * is_swept,
            version=0,
            dataset=dataset,
            order=spec.dataset.instance.order,
            samples=min(max(attack.samples for attack in suites or own), images),
            threat=replace(threat, knows=tuple(sorted({*threat.knows}))),
        )


def _stored_outcomes(row: Row, protocol: Protocol, spec: ModelSpec, loader: ModelLoader) -> Outcomes:
    dataset, count, auto = loader.dataset(spec), protocol.samples, row.ranking_attacks()[0]
    clean, robust = (rates[:count] * auto.cell.trials for rates in (auto.clean.correct, row.on_ranked_images()))
    return Outcomes(
        trials=auto.cell.trials,
        index=dataset.test_index[:count].tolist(),
        labels=dataset.test.labels[:count].tolist(),
        clean=clean.round().astype(int).tolist(),
        attacked=robust.round().astype(int).tolist(),
    )


def _description(model: ModelEntry) -> str:
    spec = model.spec
    from_scratch = not (spec.origin.checkpoints or spec.network.is_custom or spec.network.network.startswith(TIMM))
    is_shipped = type(spec.defense.instance).__module__.startswith("bench.") and not spec.defense.parts
    quoted = partial(json.dumps, ensure_ascii=False)
    name, architecture = quoted(model.name[:MAX_CHARACTERS]), quoted(spec.network.label[:MAX_CHARACTERS])
    return _DESCRIPTION.format(name=name, architecture=architecture, extra_data="false" * (from_scratch and is_shipped))
