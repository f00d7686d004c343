"""The report's sections on many ranks."""

from collections.abc import Iterator

from loadbench.analysis.scaling import TARGET_EFFICIENCY, Scaling
from loadbench.report import phrases
from loadbench.report.blocks import Block, Code, Item, Items, Paragraph, Table
from loadbench.report.document import Advice
from loadbench.util.formatting import count, figure, size

# A larger job shows the ranks that wait the longest; the JSON has them all.
SHOWN_RANKS = 16


def rank_waits(advice: Advice) -> Iterator[Block]:
    if (point := advice.baseline or advice.best) and point.ranks:
        worst = sorted(point.ranks, key=lambda each: -each.data_wait)[:SHOWN_RANKS]
        rows = [
            [str(r.rank), f"{r.data_wait:.0%}", f"{r.others_wait:.0%}"]
            for r in sorted(worst, key=lambda each: each.rank)
        ]
        yield Table(["Rank", "waits for its data", "waits for other ranks' data"], rows)


def remedies(advice: Advice) -> Iterator[Block]:
    if not advice.scaling or not (tried := advice.scaling.remedies):
        return
    items = [
        Item(
            f"{r.title}: {phrases.gain(r.gain)}, {r.gain.basis}",
            [Paragraph(f"Cost: {r.cost}", "aside"), Code(r.code, "python")],
        )
        for r in tried
        if r.gain.is_gain
    ]
    if items:
        yield Items(items, numbered=True)
        yield Paragraph("Each was tried alone, so these gains do not multiply.", "aside")
    if idle := [f"{r.title}: {phrases.gain(r.gain)}" for r in tried if not r.gain.is_gain]:
        yield Paragraph(f"No sure gain. {'; '.join(idle)}.")


def scaling(advice: Advice) -> Iterator[Block]:
    if not (found := advice.scaling) or not found.scopes:
        return
    yield Table(
        [
            f"Ranks ({found.scopes[0].images_per_s.basis})",
            "images/s each",
            "efficiency",
            "exposed ms a step",
        ],
        [
            [
                _scope(s.ranks, s.nodes),
                phrases.rate(s.images_per_s),
                f"{s.efficiency.value:.0%}" if s.efficiency else "–",
                f"{1000 * s.exposed_s:,.0f}",
            ]
            for s in found.scopes
        ],
    )
    if found.links:
        yield Table(
            ["All-reduce (measured)", "through", "latency", "one bucket", "all gradients"],
            [
                [
                    _scope(k.ranks, k.nodes),
                    ", ".join(k.transports) or k.library,
                    f"{figure(1000 * k.latency_s, 2)} ms",
                    _speed(k.bucket_bus_bytes_per_s),
                    _speed(k.bus_bytes_per_s),
                ]
                for k in found.links
            ],
            text_columns=2,
        )
        yield Paragraph(_bandwidth(found))
    if found.forecasts:
        yield Table(
            ["Predicted images/s in all", "all-reduce", "a server for each node"],
            [
                [
                    f"{count(f.nodes, 'node')} at {_speed(f.bus_bytes_per_s)}",
                    figure(f.all_reduce, 2),
                    figure(f.parameter_servers, 2),
                ]
                for f in found.forecasts
            ],
        )


def _bandwidth(found: Scaling) -> str:
    link = found.links[-1]
    text = (
        f"The job gets {_speed(link.bus_bytes_per_s)} of bus bandwidth for its "
        f"{size(link.gradient_bytes)} of gradients"
    )
    if (stated := found.link_bytes_per_s) and link.nodes > 1:
        text += f", {link.bus_bytes_per_s / stated:.0%} of the link's {_speed(stated)}"
    if needed := found.needed_bus_bytes_per_s:
        return f"{text}. {TARGET_EFFICIENCY:.0%} efficiency needs {_speed(needed)} (predicted)."
    return f"{text}."


def _scope(ranks: int, nodes: int) -> str:
    return f"{ranks} on {count(nodes, 'node')}"


def _speed(bytes_per_s: float) -> str:
    return f"{size(bytes_per_s)}/s"
