"""Blocks as one HTML file that needs no network."""

from collections.abc import Sequence
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from loadbench.report import charts, phrases
from loadbench.report.blocks import Block
from loadbench.report.document import Advice
from loadbench.util.formatting import duration, figure, printable


class Tile(NamedTuple):
    """A headline figure."""

    name: str
    value: str
    note: str


def render(blocks: Sequence[Block], advice: Advice) -> str:
    """Write the page. The advice gives it its charts and its headline figures."""
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printable_value,
    )
    return environment.get_template("page.html").render(
        blocks=blocks,
        verdict=advice.verdict,
        tiles=_tiles(advice),
        kind=lambda block: type(block).__name__,
        chart=lambda name: Markup(charts.svg(name, advice) or ""),
    )


def _printable_value(value: object) -> object:
    # Markup is a kind of str, and would be escaped a second time if it became a plain one.
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value)
    return value


def _tiles(advice: Advice) -> list[Tile]:
    best = advice.best
    if best is None:
        return []
    current = advice.baseline or best
    tiles = [Tile("Throughput now", phrases.rounded(current.rate), f"images/s, {current.basis}")]
    if ceiling := current.ceiling_images_per_s:
        basis = "emulated" if advice.emulated else "measured"
        tiles.append(Tile("Ceiling now", figure(ceiling), f"images/s, {basis}"))
    if not advice.recommendations:
        tiles.append(Tile("Epoch", duration(current.epoch_s), "predicted"))
        return tiles
    note = f"images/s, {best.basis}"
    # A step has a starting point and no gain where its two rates come from different sources.
    if any(step.before and not step.gain for step in advice.recommendations):
        note += ", at another source's rate"
    tiles.append(Tile("Best setting", phrases.rounded(best.rate), note))
    tiles.append(Tile("Its epoch", duration(best.epoch_s), "predicted"))
    return tiles
