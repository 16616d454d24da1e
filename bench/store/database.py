"""Reading and writing results. Every write is one transaction."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from uuid import uuid4

from sqlalchemy import Connection, delete, func, insert, select, update

from bench.errors import InputError, unknown
from bench.observations import Notes
from bench.store.connection import connect
from bench.store.records import Chunk, Entry, Failure, ModelRecord, Unit
from bench.store.schema import chunks, entries, failures, matrices, models

NO_IMAGES = "no_images"  # in a matrix's presentation: its reports show nothing that is drawn from the data set's pixels


@dataclass
class StoredCell:
    """A cell's chunks, joined. They always cover the first `count` images."""

    count: int = 0
    trials: int = 1
    outcomes: dict[str, list[Any]] = field(default_factory=dict)
    notes: Notes = field(default_factory=Notes)
    chunks: list[Chunk] = field(default_factory=list)  # without their outcomes

    def add(self, chunk: Chunk) -> None:
        self.count, self.trials = chunk.stop, chunk.trials
        for name, values in chunk.outcomes.items():
            self.outcomes.setdefault(name, []).extend(values)
        self.notes += chunk.notes
        self.chunks.append(replace(chunk, outcomes={}))


@dataclass(frozen=True)
class StoredMatrix:
    name: str
    dataset: str
    presentation: dict[str, Any]
    config_hashes: dict[str, str] = field(default_factory=dict)  # of what each name stood for
    entries: list[Entry] = field(default_factory=list)
    updated: str = field(default="", compare=False)

    @property
    def options(self) -> str | None:
        """How its run departed from the registry, as in `samples=8`. None if version 0.1 stored it."""
        return self.presentation.get("options")

    @property
    def id(self) -> str:
        """Random, and fixed when the name is first stored, so that a report tells which database wrote it.

        It is empty for a matrix that version 0.1 stored.
        """
        return str(self.presentation.get("id", ""))

    @property
    def test_images(self) -> dict[str, list[Any]]:
        """Each test image's `index`, `label` and perhaps `file`, in the order of the outcomes. Empty in version 0.1."""
        return dict(self.presentation.get("test_images", {}))

    @property
    def protocols(self) -> dict[str, str]:
        """By the settings of each protocol that it ran, the name of the threat whose rows those are."""
        return dict(self.presentation.get("protocols", {}))

    @property
    def shows_images(self) -> bool:
        return not self.presentation.get(NO_IMAGES)

    def renamed(self, suffix: str) -> "StoredMatrix":
        return replace(self, name=f"{self.name}@{suffix}")


def by_unit(rows: Iterable[Entry]) -> dict[Unit, list[Entry]]:
    units: dict[Unit, list[Entry]] = {}
    for entry in rows:
        units.setdefault(entry.unit, []).append(entry)
    return units


class Store:
    def __init__(self, path: Path, create: bool = False) -> None:
        self._engine = connect(path, create)
        self._writer = self._engine.execution_options(writes=True)

    def write(self, record: ModelRecord | Chunk | Failure) -> None:
        self.write_all([record])

    def write_all(self, records: Iterable[ModelRecord | Chunk | Failure]) -> None:
        with self._writer.begin() as connection:
            for record in records:
                if isinstance(record, Chunk):
                    _append(connection, record)
                else:
                    table = models if isinstance(record, ModelRecord) else failures
                    connection.execute(insert(table).prefix_with("OR REPLACE"), vars(record))

    def write_matrix(self, matrix: StoredMatrix) -> None:
        """Replace what a matrix's name stands for. The outcomes that it pointed to stay, and images stay turned off."""
        name, updated = matrix.name, datetime.now(UTC).isoformat(timespec="seconds")
        with self._writer.begin() as connection:
            own = _presentation(connection, name)
            presentation = matrix.presentation | {"id": own.get("id", "") if own else uuid4().hex}
            # The images of a trial or a merged copy, NAME@..., are as private as those of NAME.
            parent = _presentation(connection, name.rpartition("@")[0])
            if (own or parent or _presentation(connection, name.partition("@")[0])).get(NO_IMAGES):
                presentation[NO_IMAGES] = True
            connection.execute(delete(matrices).where(matrices.c.name == name))
            head = {column: getattr(matrix, column) for column in ("name", "dataset", "config_hashes")}
            connection.execute(insert(matrices), head | {"presentation": presentation, "updated": updated})
            values = [vars(row) | {"matrix": name, "position": index} for index, row in enumerate(matrix.entries)]
            if values:
                connection.execute(insert(entries), values)

    def show_images(self, name: str, shown: bool) -> None:
        """Turn the images in a matrix's reports on or off, until this is called again."""
        with self._writer.begin() as connection:
            presentation = _presentation(connection, name) | {NO_IMAGES: not shown}
            connection.execute(update(matrices).where(matrices.c.name == name).values(presentation=presentation))

    def matrix_names(self) -> list[str]:
        with self._engine.connect() as connection:
            return list(connection.scalars(select(matrices.c.name).order_by(matrices.c.name)))

    def matrix(self, name: str) -> StoredMatrix:
        if found := self.find_matrix(name):
            return found
        raise InputError(unknown("stored matrix", name, self.matrix_names()))

    def find_matrix(self, name: str) -> StoredMatrix | None:
        with self._engine.connect() as connection:
            head = connection.execute(select(matrices).where(matrices.c.name == name)).first()
            columns = [entries.c[column.name] for column in fields(Entry)]
            query = select(*columns).where(entries.c.matrix == name).order_by(entries.c.position)
            rows = [Entry(**row) for row in connection.execute(query).mappings()]
        return StoredMatrix(**dict(zip(matrices.c.keys(), head, strict=True)), entries=rows) if head else None

    def models(self) -> dict[str, ModelRecord]:
        with self._engine.connect() as connection:
            return {row["id"]: ModelRecord(**row) for row in connection.execute(select(models)).mappings()}

    def failures(self) -> dict[str, str]:
        with self._engine.connect() as connection:
            return {row.id: row.reason for row in connection.execute(select(failures))}

    def counts(self) -> Counter[str]:
        """How many images each cell holds."""
        query = select(chunks.c.cell, func.max(chunks.c.stop)).group_by(chunks.c.cell)
        with self._engine.connect() as connection:
            return Counter({cell: count for cell, count in connection.execute(query)})  # noqa: C416

    def cells(self, ids: Iterable[str]) -> dict[str, StoredCell]:
        found = {cell: StoredCell() for cell in ids}
        names = list(found)
        query = select(*(column for column in chunks.c if column.name != "examples")).order_by(chunks.c.start)
        with self._engine.connect() as connection:
            for first in range(0, len(names), 500):  # SQLite limits a query's parameters
                for row in connection.execute(query.where(chunks.c.cell.in_(names[first : first + 500]))).mappings():
                    found[row["cell"]].add(Chunk(**row))
        return found

    def chunks(self, cell: str) -> list[Chunk]:
        query = select(chunks).where(chunks.c.cell == cell).order_by(chunks.c.start)
        with self._engine.connect() as connection:
            return [Chunk(**row) for row in connection.execute(query).mappings()]

    def examples(self, cell: str) -> bytes | None:
        with self._engine.connect() as connection:
            found = connection.scalar(select(chunks.c.examples).where(chunks.c.cell == cell, chunks.c.start == 0))
        return bytes(found) if found else None


def _presentation(connection: Connection, matrix: str) -> dict[str, Any]:
    return connection.scalar(select(matrices.c.presentation).where(matrices.c.name == matrix)) or {}


def _tail(chunk: Chunk, start: int) -> Chunk:
    """The chunk's last images. What it holds as a sum over images is shared out."""
    share = (chunk.stop - start) / (chunk.stop - chunk.start)
    return replace(
        chunk,
        start=start,
        outcomes={name: values[start - chunk.start :] for name, values in chunk.outcomes.items()},
        seconds=chunk.seconds * share,
        per_model=[round(hits * share) for hits in chunk.per_model],
        examples=None,
    )


def _append(connection: Connection, chunk: Chunk) -> None:
    """Add the images that the cell lacks. Jobs and machines can share a cell; the first to store an image counts."""
    stored = connection.scalar(select(func.max(chunks.c.stop)).where(chunks.c.cell == chunk.cell)) or 0
    if not chunk.start <= stored < chunk.stop:
        return
    connection.execute(insert(chunks), vars(chunk if stored == chunk.start else _tail(chunk, stored)))
    connection.execute(delete(failures).where(failures.c.id == chunk.cell))
