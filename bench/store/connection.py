"""Opening the database: its transactions and its format version."""

import json
import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path

from sqlalchemy import Connection, Engine, NullPool, create_engine, event, inspect, text
from sqlalchemy.engine import ExceptionContext

from bench.errors import DiskFullError, InputError
from bench.store.schema import VERSION

_MIGRATIONS = "bench.store:migrations"
# SQLite reports a spent quota, and on a network disk any lack of space, as a failed write.
_NO_SPACE = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_FSYNC)
_FAULTS_OF_THE_FILE = (
    sqlite3.SQLITE_BUSY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_READONLY,
)  # fmt: skip


def connect(path: Path, create: bool) -> Engine:
    """An engine on a database in the current format. The journal stays a rollback one: WAL fails on network disks."""
    if create:
        path.parent.mkdir(parents=True, exist_ok=True)
    elif not path.is_file():
        raise InputError(f"there are no results at {path}; run `bench run --matrix` first, or give --out")

    def open_file() -> sqlite3.Connection:
        # Readers ask for rw too: after a crash the next reader must roll the journal back. rw creates nothing.
        uri = f"{path.as_uri()}?mode={'rwc' if create else 'rw'}"
        return sqlite3.connect(uri, uri=True, timeout=60, isolation_level=None)

    to_json = partial(json.dumps, allow_nan=False, separators=(",", ":"))
    engine = create_engine("sqlite://", creator=open_file, poolclass=NullPool, json_serializer=to_json)

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        options = connection.get_execution_options()
        # A migration alters a table by dropping it for a copy, which would delete every row that refers to it.
        connection.exec_driver_sql(f"PRAGMA foreign_keys = {'OFF' if options.get('migrates') else 'ON'}")
        # A transaction that reads first and writes later fails at once if another is active, without waiting.
        connection.exec_driver_sql("BEGIN IMMEDIATE" if options.get("writes") else "BEGIN")

    @event.listens_for(engine, "handle_error")
    def name_the_cause(context: ExceptionContext) -> None:
        code = getattr(context.original_exception, "sqlite_errorcode", 0)
        if code in _NO_SPACE:
            raise DiskFullError.at(path)
        if code & 0xFF in _FAULTS_OF_THE_FILE:  # the low byte is the kind
            raise _unusable(path, context.original_exception)

    with engine.connect() as connection:
        current = _is_current(connection, path)
    if not current:
        _migrate(engine)
    return engine


def copy_database(source: Path, target: Path) -> None:
    """A consistent copy, even while a run writes to the source."""
    try:
        with (
            closing(sqlite3.connect(f"{source.as_uri()}?mode=rw", uri=True, timeout=60)) as original,
            closing(sqlite3.connect(target)) as copy,
        ):
            original.backup(copy)
    except sqlite3.DatabaseError as error:
        raise _unusable(source, error) from None


def _unusable(path: Path, error: BaseException) -> InputError:
    return InputError(f"{path} cannot be used as a results database: {error}")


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

    with engine.execution_options(writes=True, migrates=True).begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", _MIGRATIONS)
        command.upgrade(config, "head")
