"""Alembic's entry point. `bench.store.connection` passes the connection in."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], render_as_batch=True)
context.run_migrations()
