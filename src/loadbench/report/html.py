"""Blocks as one HTML file that needs no network."""

from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from loadbench.report import charts, phrases
from loadbench.report.blocks import Block
from loadbench.report.document import Advice
from loadbench.util.formatting import duration, figure, printable


def render(blocks: Sequence[Block], advice: Advice) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return environment.get_template("page.html").render(
        blocks=blocks,
        verdict=advice.verdict,
        tiles=_tiles(advice),
        kind=lambda block: type(block).__name__,
        chart=lambda name: Markup(charts.svg(name, advice) or ""),
    )


def _tiles(advice: Advice) -> list[tuple[str, str, str]]:
    """The headline figures: a name, a value and a note each."""
    now, best = advice.baseline or advice.best, advice.best
    if not now or not best:
        return []
    tiles = [("Throughput now", phrases.rounded(now.rate), f"images/s, {now.basis}")]
    if now.ceiling_images_per_s:
        basis = "emulated" if advice.emulated else "measured"
        tiles.append(("Ceiling now", figure(now.ceiling_images_per_s), f"images/s, {basis}"))
    if not advice.recommendations:
        return [*tiles, ("Epoch", duration(now.epoch_s), "predicted")]
    apart = (
        ""
        if all(step.gain or not step.before for step in advice.recommendations)
        else ", at another source's rate"
    )
    return [
        *tiles,
        ("Best setting", phrases.rounded(best.rate), f"images/s, {best.basis}{apart}"),
        ("Its epoch", duration(best.epoch_s), "predicted"),
    ]
