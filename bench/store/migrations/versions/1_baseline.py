"""Format 1."""

from alembic import op
from sqlalchemy import JSON, BigInteger, CheckConstraint, Column, Float, ForeignKey, Integer, LargeBinary, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "matrices",
        Column("name", Text, primary_key=True),
        Column("dataset", Text, nullable=False),
        Column("presentation", JSON, nullable=False),
        Column("updated", Text, nullable=False),
        Column("meanings", JSON, nullable=False),
    )
    op.create_table(
        "entries",
        Column("matrix", Text, ForeignKey("matrices.name", ondelete="CASCADE"), primary_key=True),
        Column("position", Integer, primary_key=True),
        *(Column(name, Text, nullable=False) for name in ("defense", "threat", "attack", "norm", "reason")),
        *(Column(name, Text) for name in ("model", "cell", "clean_cell", "status")),
        Column("seed", BigInteger, nullable=False),
        Column("eps", Float),
        Column("samples", Integer, nullable=False),
        Column("details", JSON, nullable=False),
    )
    op.create_table(
        "models",
        Column("id", Text, primary_key=True),
        *(Column(name, JSON, nullable=False) for name in ("traits", "provenance", "curves")),
    )
    op.create_table(
        "chunks",
        Column("cell", Text, primary_key=True),
        Column("start", Integer, primary_key=True),
        *(Column(name, Integer, nullable=False) for name in ("stop", "trials")),
        Column("seconds", Float, nullable=False),
        *(Column(name, JSON, nullable=False) for name in ("notes", "per_model", "outcomes")),
        Column("examples", LargeBinary),
        CheckConstraint(
            "typeof(start) || typeof(stop) || typeof(trials) = 'integerintegerinteger'", name="whole_numbers"
        ),
    )
    op.create_table("failures", Column("id", Text, primary_key=True), Column("reason", Text, nullable=False))
