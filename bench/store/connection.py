"""Opening the database: its transactions and its format version."""

import json
import sqlite3
from functools import partial
from pathlib import Path

from sqlalchemy import Connection, Engine, NullPool, create_engine, event, inspect, text
from sqlalchemy.exc import DatabaseError

from bench.errors import InputError
from bench.store.schema import VERSION


def connect(path: Path, create: bool) -> Engine:
    """An engine on a database in the current format. The journal stays a rollback one: WAL fails on network disks."""
    if create:
        path.parent.mkdir(parents=True, exist_ok=True)
    elif not path.is_file():
        raise InputError(f"there are no results at {path}; run `bench run --matrix` first, or give --out")

    def open_file() -> sqlite3.Connection:
        # Readers ask for rw too: after a crash the next reader must roll the journal back. rw creates nothing.
        uri = f"{path.as_uri()}?mode={'rwc' if create else 'rw'}"
        connection = sqlite3.connect(uri, uri=True, timeout=60, isolation_level=None)
        connection.execute("PRAGMA foreign_keys = ON")
        return connection

    to_json = partial(json.dumps, allow_nan=False, separators=(",", ":"))
    engine = create_engine("sqlite://", creator=open_file, poolclass=NullPool, json_serializer=to_json)

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        # A transaction that reads first and writes later fails at once if another is active, without waiting.
        connection.exec_driver_sql("BEGIN IMMEDIATE" if connection.get_execution_options().get("writes") else "BEGIN")

    try:
        with engine.connect() as connection:
            current = _is_current(connection, path)
        if not current:
            _migrate(engine)
    except DatabaseError as error:
        raise InputError(f"{path} cannot be opened as a results database: {error.orig}") from None
    return engine


def _is_current(connection: Connection, path: Path) -> bool:
    tables = inspect(connection).get_table_names()
    if not tables:
        return False
    found = connection.scalar(text("SELECT version_num FROM alembic_version")) if "alembic_version" in tables else ""
    if not str(found).isdecimal():
        raise InputError(f"{path} is another program's database; give another --out")
    if int(found) > int(VERSION):
        raise InputError(f"{path} has format {found}, and this version reads up to {VERSION}; upgrade defense-bench")
    return bool(found == VERSION)


def _migrate(engine: Engine) -> None:
    from alembic import command  # slow to import, and rarely needed
    from alembic.config import Config

    with engine.execution_options(writes=True).begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "bench.store:migrations")
        command.upgrade(config, "head")
