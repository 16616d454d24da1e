"""Commands for someone who is adding to the registry."""

from pathlib import Path

import click

from bench.cli.options import with_workspace
from bench.workspace import Workspace


@click.command("list")
@click.argument("section", required=False)
@with_workspace
def list_entries(workspace: Workspace, section: str | None) -> None:
    """Show what the registry offers, or one SECTION of it, such as defenses."""
    from bench.cli.terminal import print_registry
    from bench.errors import InputError, unknown
    from bench.registry.study import open_registry

    sections = open_registry(workspace.registry).sections
    if section and section not in sections:
        raise InputError(unknown("section", section, sections))
    print_registry({section: sections[section]} if section else sections)


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path), default="secret.key")
@with_workspace
def keygen(workspace: Workspace, file: Path) -> None:
    """Write a new 256-bit secret to FILE, for a defense's `key_file:`."""
    from bench.models.key_file import write_key_file

    write_key_file(file)
    click.echo(f"Wrote {file}. Keep it secret and keep a copy: a model trained with it is useless without it.")
