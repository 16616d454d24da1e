"""The board as one static page, which needs no script and no other file."""

from pathlib import Path
from typing import get_args

from bench.attacks.core.threat import Grant
from bench.board.standings import Standings
from bench.board.submissions import printable
from bench.config.protocols import Protocol
from bench.report.templating import environment, write_text
from bench.scoring.outcomes import interval
from bench.scoring.wording import ball_name, listing

_KNOWLEDGE = {"weights": "the weights", "key": "the key", "data": "training data"}


def write_site(standings: Standings, title: str, folder: Path) -> Path:
    templates = environment(autoescape=True)
    templates.filters.update(settings=_settings, printable=printable, percent=lambda rates: f"{100 * rates.mean():.1f}")
    templates.filters.update(interval=lambda rates: "{:.1f} to {:.1f}".format(*interval(rates)))
    template = templates.get_template("leaderboard.html")
    page = template.render(title=title, boards=standings.boards(), refused=standings.refused)
    return write_text(folder / "index.html", page)


def _settings(protocol: Protocol) -> str:
    threat, count = protocol.threat, f"{protocol.samples:,}"
    images = {
        "official": f"The first {count} test images of {{}}, in the official order",
        "shuffled": f"{count} test images of {{}}, in the fixed shuffle",
    }.get(str(protocol.order), f"{count} listed test images of {{}}")
    known = listing(_KNOWLEDGE.get(each, each) for each in get_args(Grant) if each in threat.knows) or "nothing"
    budget = f", for {threat.queries:,} queries per image" if threat.queries else ""
    effort = "full effort" if protocol.effort == 1 else f"effort {protocol.effort:g}, where 1 is the usual"
    return (
        f"{images.format(printable(protocol.dataset)[:100])}. {ball_name(threat.norm, threat.eps)}. "
        f"The attacker has {known}{budget}. Attacked by auto at {effort}."
    )
