"""Everything that one matrix's report shows, in any format."""

from dataclasses import dataclass, field

from bench.report import charts
from bench.report.blocks import Figure, Grid, Strip
from bench.report.boards import Board, boards, overview
from bench.report.methods import methods
from bench.report.pictures import Album, correlations
from bench.report.scores import Scores, count_range
from bench.report.tables import Table, probes, tables
from bench.scoring.table import Results
from bench.store.database import Store


@dataclass
class Content:
    scores: Scores
    boards: list[Board]
    methods: list[str]
    overview: Grid | None = None
    tables: list[Grid] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    strips: list[Strip] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)  # titles of declared tables for which the matrix has nothing

    @classmethod
    def read(cls, store: Store, matrix: str, images: bool) -> "Content":
        scores = Scores(Results.read(store, matrix))
        content, album = cls(scores, boards(scores), methods(scores)), Album(store, scores) if images else None
        if any(board.bounded for board in content.boards):
            content.overview = overview(scores, content.boards)
        for table in tables(scores):
            content._add(table, album)
        content.tables.append(probes(scores))
        content.figures += [charts.trade_off(scores, content.boards), charts.query_curves(scores)]
        if album:
            content.figures += album.signal_traces()
            content.strips = album.strips()
        content.tables = [grid for grid in content.tables if grid.rows]
        content.figures = [figure for figure in content.figures if figure.charts]
        return content

    def _add(self, table: Table, album: Album | None) -> None:
        chart = table.declared.chart
        if not table.rows:
            self.empty.append(table.title)
        elif chart == "correlation":
            self.tables.append(correlations(table))
            self.figures += [album.correlation_clouds(table)] if album else []
        elif chart:
            figure = charts.lines(table) if chart == "lines" else charts.bars(table)
            self.figures.append(figure)
            self.empty += [] if figure.charts else [table.title]
        else:
            self.tables.append(table.grid())

    @property
    def title(self) -> str:
        return str(self.scores.matrix.presentation.get("title") or self.scores.matrix.name)

    @property
    def note(self) -> str:
        return str(self.scores.matrix.presentation.get("note", ""))

    @property
    def facts(self) -> list[str]:
        """The run in a line."""
        scores = self.scores
        threats = {arena.threat for arena in scores.by_arena}
        counts = {"defense": len(scores.defenses), "threat": len(threats), "seed": len(scores.seeds)}
        return [
            scores.matrix.dataset,
            *(f"{count} {noun}{'' if count == 1 else 's'}" for noun, count in counts.items()),
            f"{count_range(score.n for score in scores.done)} test images" if scores.done else "no results yet",
            scores.matrix.updated[:10],
        ]
