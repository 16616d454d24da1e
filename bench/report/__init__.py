"""Reports, rendered from the database alone. Nothing here imports torch.

`scores` averages the export's rows over seeds. `boards`, `tables`, `charts`, `pictures` and `methods` turn those into
the format-free `blocks`, which `content` gathers and `page` (HTML) or `paper` (LaTeX, Markdown) writes.
"""

import hashlib
import re
from pathlib import Path

from bench.errors import InputError, unknown
from bench.workspace import Workspace

FORMATS = ("html", "latex", "markdown")


def write_report(workspace: Workspace, matrix: str, form: str = "html", images: bool = True) -> Path:
    """Returns the file to open. Without `images`, nothing drawn from the data set's pixels is written."""
    # The registry imports this package for its schema, and should not pay for pandas and Jinja.
    from bench.report.content import Content
    from bench.report.page import write_page
    from bench.report.paper import write_paper
    from bench.store.database import Store

    if form not in FORMATS:
        raise InputError(unknown("format", form, FORMATS))
    content = Content.read(Store(workspace.database), matrix, images)
    if form == "html":
        return write_page(content, workspace.reports / f"{file_stem(matrix)}.html")
    return write_paper(content, workspace.reports / f"{file_stem(matrix)}-{form}", form)


def file_stem(name: str) -> str:
    """The name itself, if it can be a file's inside one folder on any system; else a likeness that is its alone."""
    safe = re.sub(r'[\x00-\x1f/\\:*?"<>|]|^\.', "_", name)[:50]
    if safe == name and name.lower() not in ("", "index"):
        return name
    return f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
