"""Stored outcomes that no run can have produced, as after an edit by hand."""

import math
from collections.abc import Iterator

from bench.store.database import Store, StoredCell
from bench.store.records import Chunk, Entry, ModelRecord

_DRAWS = 20  # the judge's, for a random model. It needs torch, so a test keeps this equal to its own.
_OUT_OF_TRIALS = ("hits", "rejected", "on_target", "matches", "found", "by_noise")
_OTHER_COUNTS = {"plain_hits": 1, "owner_hits": 1, "owner_matches": 1, "queries": math.inf, "attacked": math.inf}
_BORDERLINE_SHARE, _BORDERLINE_IMAGES = 0.02, 2  # two machines that share a cell may round these few differently


def impossible_outcomes(store: Store) -> Iterator[str]:
    """What is wrong, with the row that it belongs to."""
    entries = [entry for name in store.matrix_names() for entry in store.matrix(name).entries]
    names = {entry.clean_cell: f"{entry.defense}, clean images" for entry in entries}
    names |= {entry.cell: f"{entry.defense}, {entry.threat}, {entry.attack}" for entry in entries}
    cells = {cell: StoredCell() for cell in store.counts()}
    for id, cell in cells.items():
        for chunk in store.chunks(id):
            if fault := next(_chunk_faults(chunk, cell), None):
                yield f"{names.get(id, f'cell {id}')}, images {chunk.start} to {chunk.stop}: {fault}"
                return  # the rows' checks rely on these
            cell.add(chunk)
    models = store.models()
    for entry in entries:
        cell, clean = (cells.get(id or "", StoredCell()) for id in (entry.cell, entry.clean_cell))
        for fault in _row_faults(entry, cell, clean, models.get(entry.model or "")):
            yield f"{entry.defense}, {entry.threat}, {entry.attack}: {fault}"


def _chunk_faults(chunk: Chunk, before: StoredCell) -> Iterator[str]:
    outcomes = chunk.outcomes
    if not before.count == chunk.start < chunk.stop:
        yield f"they do not follow the {before.count} before them"
    if chunk.trials < 1 or (before.count and chunk.trials != before.trials):
        yield f"it counts out of {chunk.trials} trials"
    if not isinstance(outcomes, dict) or not outcomes:
        yield "it has no outcomes"
    for name, values in outcomes.items():
        if not isinstance(values, list) or len(values) != chunk.stop - chunk.start:
            yield f"{name} does not have one value per image"
        most = chunk.trials if name in _OUT_OF_TRIALS else _OTHER_COUNTS.get(name)
        for value in values:
            if most and not (type(value) is int and 0 <= value <= most):
                yield f"{name} holds {value!r}, which is no count" + f" out of {most}" * (most < math.inf)
            if name == "selection" and not (type(value) in (int, float) and 0 <= value <= chunk.trials):
                yield f"selection holds {value!r}, which is no count out of {chunk.trials}"
            if name == "distance" and not (value is None or (type(value) in (int, float) and value >= 0)):
                yield f"distance holds {value!r}"
    pairs = zip(outcomes.get("hits", ()), outcomes.get("rejected", ()), strict=False)
    if any(hits + rejected > chunk.trials for hits, rejected in pairs):
        yield "an image is both correct and rejected"
    most = chunk.trials * (chunk.stop - chunk.start) / max(len(chunk.per_model), 1)
    if not all(0 <= hits <= most for hits in chunk.per_model):
        yield "one of the attacker's models has more hits than there are images"


def _row_faults(entry: Entry, cell: StoredCell, clean: StoredCell, model: ModelRecord | None) -> Iterator[str]:
    if entry.samples < 1 or (entry.eps or 0) < 0:
        yield f"it has {entry.samples} samples at eps {entry.eps}"
    if not cell.count:
        return
    if not model:
        yield "its model is not stored"
        return
    if any(len(each.outcomes.get("hits", ())) != each.count for each in (cell, clean)):
        yield "some of its images have no hits"
        return
    if entry.cell == entry.clean_cell:
        yield "its outcomes are those of the clean images"
    trials = _DRAWS if model.traits.random else 1
    for each in filter(lambda each: each.count, [clean, cell] if entry.details.makes_images else [clean]):
        if each.trials != trials or len(each.outcomes.get("selection", ())) != each.count * model.traits.random:
            yield f"it is not judged as a {'random' if model.traits.random else 'deterministic'} model is"
    if entry.details.budget is not None and max(cell.outcomes.get("queries", [0])) > entry.details.budget:
        yield f"it made more than its {entry.details.budget} queries"
    if (entry.details.suite or entry.details.stage_of) and not model.traits.random and clean.count:
        # A suite keeps the source image unless it finds a stronger one.
        rejected = clean.outcomes.get("rejected", [0] * clean.count)
        triples = zip(cell.outcomes["hits"], clean.outcomes["hits"], rejected, strict=False)
        repaired = sum(hits > right + refused for hits, right, refused in triples)
        if repaired > max(_BORDERLINE_IMAGES, _BORDERLINE_SHARE * cell.count):
            yield f"{repaired} images that are wrong before the attack are right after it"
