"""The page's charts, as inline SVG that takes its ink from the page's own colours."""

import io
import re
from collections.abc import Callable, Mapping
from itertools import cycle
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from loadbench.report import phrases, summary
from loadbench.report.document import Advice
from loadbench.util.formatting import figure, printable

# Okabe and Ito's palette, which colour-blind readers can tell apart. Markers differ as well.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#d55e00",
    "#cc79a7",
    "#56b4e9",
)
GREY = "#8b949e"
SERIES = (
    (GREY, "o"),
    (BLUE, "s"),
    (ORANGE, "^"),
    (GREEN, "D"),
    (PURPLE, "v"),
    (RED, "P"),
    (SKY, "X"),
)
PARTS = {
    "wait": ORANGE,
    "transfer": PURPLE,
    "step": BLUE,
    "forward": BLUE,
    "backward": SKY,
    "optimizer": GREEN,
}
PARTS |= {
    "exchange": RED,
    "model": BLUE,
    "read": GREEN,
    "decode": BLUE,
    "augment": ORANGE,
    "collate": PURPLE,
    "hand-over": SKY,
}
VERDICTS = {"compute-bound": BLUE, "borderline": GREY, "input-bound": ORANGE}
WIDTH = 7.6

_INK = "#010203"  # Stands for the text colour, and is replaced by it.
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "loadbench",
    "text.parse_math": False,
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.alpha": 0.12,
    "legend.frameon": False,
    "axes.edgecolor": GREY,
    **dict.fromkeys(
        ["text.color", "axes.labelcolor", "xtick.color", "ytick.color", "grid.color"], _INK
    ),
}


def svg(name: str, advice: Advice) -> str | None:
    """None if the results have nothing for that chart."""
    with rc_context(_STYLE):  # type: ignore[arg-type]
        if not (chart := _CHARTS[name](advice)):
            return None
        out = io.StringIO()
        chart.savefig(
            out,
            format="svg",
            transparent=True,
            metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]),
        )
    text = out.getvalue()
    text = text[text.index("<svg") :].replace(_INK, "currentColor")
    text = re.sub(r"<style.*?</style>", "", text, count=1, flags=re.DOTALL)
    return re.sub(r'(<[^>]*? id="|href="#|url\(#)', rf"\1{name}-", text)  # One page, distinct ids.


def _axes(height: float) -> tuple[Figure, Any]:
    chart = Figure((WIDTH, height), layout="constrained")
    return chart, chart.add_subplot()


def _workers(advice: Advice) -> Figure | None:
    loaders = [loader for loader in summary.leaders(advice) if loader.supply][: len(SERIES)]
    if not loaders:
        return None
    chart, axes = _axes(3.9)
    for loader, (colour, marker) in zip(loaders, SERIES, strict=False):
        workers, rates = [p.workers for p in loader.supply], [p.images_per_s for p in loader.supply]
        errors = [[r.value - r.low for r in rates], [r.high - r.value for r in rates]]
        style = {
            "color": colour,
            "marker": marker,
            "markersize": 5.5,
            "linewidth": 1.8,
            "elinewidth": 0.8,
        }
        axes.errorbar(
            workers, [r.value for r in rates], errors, label=printable(loader.label), **style
        )
        ceilings = {c.compute: c.images_per_s.value for c in advice.ceilings if c.images_per_s}
        knees = [
            (k.workers, ceilings[k.compute])
            for k in loader.knees
            if k.workers is not None and k.compute in ceilings
        ]
        axes.plot(
            [w for w, _ in knees],
            [c for _, c in knees],
            "o",
            color=colour,
            markersize=12,
            fillstyle="none",
        )
    above = 0.0
    for ceiling in sorted(
        (c for c in advice.ceilings if c.images_per_s),
        key=lambda c: getattr(c.images_per_s, "value", 0),
    ):
        assert ceiling.images_per_s
        value = ceiling.images_per_s.value
        axes.axhline(value, color=_INK, linestyle=(0, (4, 4)), linewidth=0.8, alpha=0.55)
        above = max(value, above + 0.055 * axes.get_ylim()[1])  # Close ceilings' labels stack.
        name = phrases.compute_label(ceiling.compute, advice) or "ceiling"
        axes.text(
            1.01,
            above,
            f"{name}: {figure(value)}",
            transform=axes.get_yaxis_transform(),
            va="center",
            fontsize=8.5,
        )
    axes.set(xlabel="workers", ylabel="images per second", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(axis="y")
    chart.legend(loc="outside upper left", ncols=3)
    return chart


def _bars(
    rows: Mapping[str, Mapping[str, float]], unit: str, name: Callable[[str], str]
) -> Figure | None:
    if not rows:
        return None
    chart, axes = _axes(1.1 + 0.42 * len(rows))
    named, colours = set(), dict(PARTS)
    spare = cycle([ORANGE, BLUE, RED, SKY, GREY])  # For the steps of the user's own Compose.
    for place, parts in enumerate(rows.values()):
        left = 0.0
        for part, seconds in parts.items():
            key = part.partition("+")[0]
            label = None if key in named else name(key)
            axes.barh(
                place,
                1000 * seconds,
                0.62,
                left,
                color=colours.setdefault(key, next(spare)),
                label=label,
            )
            named.add(key)
            left += 1000 * seconds
        axes.text(
            left, place, f"  {figure(left, 2)}".replace(" ", "\N{NO-BREAK SPACE}"), va="center"
        )
    axes.set_yticks(range(len(rows)), [printable(label) for label in rows])
    axes.tick_params(axis="y", length=0)
    axes.set(
        xlabel=unit,
        ylim=(len(rows) - 0.5, -0.5),
        xlim=(0, 1120 * max(sum(p.values()) for p in rows.values()) or 1),
    )
    chart.legend(loc="outside upper right", ncols=5)
    return chart


def _step(advice: Advice) -> Figure | None:
    points = [] if advice.job.loader_only else advice.measured[:8]
    rows = {phrases.setting(point, advice).replace(", ", "\n", 1): point.step_s for point in points}
    return _bars(rows, "milliseconds a step", lambda phase: phrases.PHASES.get(phase, phase))


def _stages(advice: Advice) -> Figure | None:
    rows = {loader.label: loader.stage_cpu_s for loader in advice.loaders if loader.stage_cpu_s}
    return _bars(rows, "CPU milliseconds an image", str)


def _map(advice: Advice) -> Figure | None:
    loaders = [loader for loader in advice.loaders if loader.knees]
    computes = [ceiling.compute for ceiling in advice.ceilings if ceiling.images_per_s]
    if not loaders or not computes:
        return None
    chart, axes = _axes(0.7 + 0.5 * len(loaders))
    for y, loader in enumerate(loaders):
        for knee in (knee for knee in loader.knees if knee.compute in computes):
            x = computes.index(knee.compute)
            axes.add_patch(
                Rectangle(
                    (x - 0.49, y - 0.46),
                    0.98,
                    0.92,
                    color=VERDICTS[knee.verdict],
                    alpha=0.28,
                    linewidth=0,
                )
            )
            state = phrases.knee(knee)
            state = f"knee at {state}" if knee.verdict == "compute-bound" else state
            cores = f"\nneeds {figure(knee.cores_needed, 2)} cores" if knee.cores_needed else ""
            axes.text(
                x, y, state + cores, ha="center", va="center", fontsize=min(9, 42 / len(computes))
            )
    axes.set_xticks(
        range(len(computes)),
        [phrases.compute_label(c, advice).replace(", ", "\n") for c in computes],
    )
    axes.set_yticks(range(len(loaders)), [printable(loader.label) for loader in loaders])
    axes.set(xlim=(-0.5, len(computes) - 0.5), ylim=(len(loaders) - 0.5, -0.5))
    axes.xaxis.tick_top()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return chart


_CHARTS = {"workers": _workers, "step": _step, "stages": _stages, "map": _map}
