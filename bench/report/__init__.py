"""Reports, rendered from the database alone."""

from pathlib import Path

from jinja2 import Template

from bench.files import replacing
from bench.scoring.table import Results
from bench.store.database import Store
from bench.workspace import Workspace


def write_report(workspace: Workspace, matrix: str) -> Path:
    table = Results.read(Store(workspace.database), matrix).export().to_html(index=False, na_rep="")
    page = Template("<!doctype html><title>{{ name }}</title>{{ table | safe }}", autoescape=True)
    path = workspace.reports / f"{matrix}.html"
    with replacing(path) as temporary:
        temporary.write_text(page.render(name=matrix, table=table), encoding="utf-8")
    return path
