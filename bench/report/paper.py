"""The report for a paper: LaTeX or Markdown, with each figure in a file."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from bench.report import appendix
from bench.report.blocks import Block, Figure
from bench.report.content import Content
from bench.report.paper_tables import board_table, footnotes, letters, overviews, with_best
from bench.report.templating import environment, write_text
from bench.report.typesetting import Typeset, latex_cited, latex_text, markdown_text
from bench.scoring.flags import in_order

_PIXELS = "images-"  # starts the name of every file that is drawn from the data set's images
_FORMATS = {"latex": ("pdf", latex_text), "markdown": ("png", markdown_text)}  # the figures' suffix, and the escape


def image_files(folder: Path) -> list[Path]:
    """The figures in a paper's folder that are drawn from the data set's images."""
    return [path for suffix in ("pdf", "png", "tex") for path in folder.glob(f"{_PIXELS}*.{suffix}")]


def write_paper(content: Content, path: Path, form: str) -> Path:
    from bench.report import drawing  # matplotlib is slow to import

    folder, (figure_suffix, escape) = path.parent, _FORMATS[form]
    for stale in image_files(folder):  # or --no-images would leave an earlier report's
        stale.unlink()
    results = content.results
    boards = {key: with_best(board_table(results, key)) for key in results.rankings}
    swept = [table for key, table in boards.items() if results.is_swept(key.threat)]  # curves and overviews have these
    others = [table for table in boards.values() if table not in swept]
    every = [*others, *map(with_best, [*overviews(results), *content.tables]), *swept]
    tables = _by_stem(every, lambda table: "table-")
    figures = _by_stem(content.figures, lambda figure: _PIXELS if figure.shows_pixels else "figure-")
    for stem, figure in figures.items():
        drawing.save_figure(figure, folder / f"{stem}.{figure_suffix}")
    pictures = drawing.save_image_rows(content.image_rows, folder, f"{_PIXELS}examples-{{}}.{figure_suffix}")

    # Braces are LaTeX's own, and every value that a template prints is escaped.
    templates = environment(
        block_start_string="<%",
        block_end_string="%>",
        variable_start_string="<<",
        variable_end_string=">>",
        comment_start_string="<#",
        comment_end_string="#>",
        finalize=escape,
    )
    templates.globals.update(footnotes=footnotes, letters=letters, explained=_explained)
    templates.filters.update(cited=latex_cited, label=lambda text, block: Typeset(latex_text(text, block.latex)))
    blocks: dict[str, Block] = {**tables, **figures}
    further = [stem for stem, block in blocks.items() if block in swept or stem.startswith(_PIXELS)]
    values = {
        "report": content,
        "blocks": blocks,
        "figures": figures,
        "main": [stem for stem in blocks if stem not in further],
        "further": further,
        "pictures": pictures,
        "appendix_caption": appendix.CAPTION,
    }
    if form == "latex":
        for name in ("methods.tex", "parameters.tex", "references.bib"):
            write_text(folder / name, templates.get_template(name).render(values))
        for stem, block in blocks.items():
            template = templates.get_template("figure.tex" if stem in figures else "table.tex")
            write_text(folder / f"{stem}.tex", template.render(block=block, stem=stem))
    return write_text(path, templates.get_template(path.name).render(values))


def _explained(figure: Figure) -> str:
    """The caption, and which series have flagged points."""
    flagged = []
    for entry in (entry for entry in figure.legend if entry.kind != "bars"):
        own = (series for series in figure.series if series.legend_key == entry.legend_key)
        if flags := in_order(flag for series in own for point in series.points for flag in point.flags):
            flagged.append(f"{entry.label} ({letters(flags, figure)})")
    return f"{figure.caption} Hollow points have notes: {', '.join(flagged)}.".strip() if flagged else figure.caption


def _by_stem[B: Block](blocks: Sequence[B], prefix: Callable[[B], str]) -> dict[str, B]:
    """Each block under a file name of its own, made of characters that no format escapes."""
    found: dict[str, B] = {}
    for block in blocks:
        words = re.findall(r"[a-z0-9]+", block.name.lower().removeprefix(prefix(block))[:60])
        stem = prefix(block) + ("-".join(words) or "unnamed")
        while stem in found:
            stem += "-again"
        found[stem] = block
    return found
