"""The tables. A change here needs a migration, and a new VERSION."""

from sqlalchemy import (
    JSON,
    BigInteger,
    CheckConstraint,
    Column,
    Float,
    ForeignKey,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)

VERSION = "1"  # the newest Alembic revision
metadata = MetaData()

matrices = Table(
    "matrices",
    metadata,
    Column("name", Text, primary_key=True),
    Column("dataset", Text, nullable=False),
    Column("presentation", JSON, nullable=False),
    Column("updated", Text, nullable=False),  # ISO 8601, in UTC
    Column("meanings", JSON, nullable=False),  # a digest per name, by which a merge tells whether two agree
)

entries = Table(
    "entries",
    metadata,
    Column("matrix", Text, ForeignKey("matrices.name", ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("defense", Text, nullable=False),
    Column("threat", Text, nullable=False),
    Column("attack", Text, nullable=False),
    Column("seed", BigInteger, nullable=False),
    Column("norm", Text, nullable=False),
    Column("eps", Float),
    Column("samples", Integer, nullable=False),
    Column("model", Text),
    Column("cell", Text),
    Column("clean_cell", Text),
    Column("status", Text),
    Column("reason", Text, nullable=False),
    Column("details", JSON, nullable=False),
)

models = Table(
    "models",
    metadata,
    Column("id", Text, primary_key=True),
    Column("traits", JSON, nullable=False),
    Column("provenance", JSON, nullable=False),
    Column("curves", JSON, nullable=False),
)

# Outcomes are one JSON array per measure, with a value per image: a row per image would be ten times slower to read.
chunks = Table(
    "chunks",
    metadata,
    Column("cell", Text, primary_key=True),
    Column("start", Integer, primary_key=True),
    Column("stop", Integer, nullable=False),
    Column("trials", Integer, nullable=False),
    Column("seconds", Float, nullable=False),
    Column("notes", JSON, nullable=False),
    Column("per_model", JSON, nullable=False),
    Column("outcomes", JSON, nullable=False),
    Column("examples", LargeBinary),
    # SQLite would store a NumPy integer as a blob, which sorts after every number.
    CheckConstraint("typeof(start) || typeof(stop) || typeof(trials) = 'integerintegerinteger'", name="whole_numbers"),
)

failures = Table(
    "failures",
    metadata,
    Column("id", Text, primary_key=True),
    Column("reason", Text, nullable=False),
)
