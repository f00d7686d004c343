"""The report's section on where the time goes."""

from collections.abc import Callable, Iterator, Sequence

from loadbench.analysis.point import Point
from loadbench.report import cluster, phrases
from loadbench.report.blocks import Block, Chart, Paragraph, Table
from loadbench.report.document import Advice
from loadbench.util.formatting import duration, size


def time_spent(advice: Advice) -> Iterator[Block]:
    points = {
        name: p
        for name, p in (("baseline", advice.baseline), ("best", advice.best))
        if p and p.trials
    }
    if len({point.setting for point in points.values()}) == 1:
        points = {advice.best.basis if advice.best else "": next(iter(points.values()))}
    yield Chart(
        "step",
        "A step's time in each setting that ran end to end "
        f"({'emulated' if advice.emulated else 'measured'}).",
    )
    yield Chart(
        "stages",
        "CPU cost by stage (measured). Where a library fuses augmenting and collating, "
        "they count as one.",
    )
    rows = [_step_rows(point) | _resource_rows(point) for point in points.values()]
    if names := dict.fromkeys(name for row in rows for name in row):
        yield Table(
            ["", *points], [[name, *(row.get(name, "–") for row in rows)] for name in names]
        )
    yield from cluster.rank_waits(advice)
    stages = [
        [
            loader.label,
            ", ".join(f"{name} {1000 * s:.2f}" for name, s in loader.stage_cpu_s.items()),
        ]
        for loader in advice.loaders
        if loader.stage_cpu_s
    ]
    if stages:
        yield Table(["Loader", "CPU ms per image, by stage (measured)"], stages, text_columns=2)
    if (storage := advice.storage) and not advice.remote:
        source = "storage" if storage.uncached else "cache, as eviction was not confirmed"
        reads = advice.best.images_per_s * advice.data.bytes_per_image if advice.best else 0
        yield Paragraph(
            f"The source ({storage.file_system}) gave {size(storage.random_bytes_per_s)}/s in "
            f"small random reads and {size(storage.sequential_bytes_per_s)}/s in order, to "
            f"{storage.readers} readers, from {source}. Uncached, "
            f"the best setting needs {size(reads)}/s."
        )


def _step_rows(point: Point) -> dict[str, str]:
    total = sum(point.step_s.values())
    rows = {
        f"{phrases.PHASES.get(phase, phase)}, "
        "ms a step": f"{1000 * seconds:,.1f} ({seconds / total:.0%})"
        for phase, seconds in point.step_s.items()
    }
    for cause, name in (
        ("contention", "contention with the loader"),
        ("communication", "the network"),
    ):
        if point.losses.get(cause, 0) >= 0.005:
            rows[f"lost to {name}"] = f"{point.losses[cause]:.0%}"
    return rows


def _resource_rows(point: Point) -> dict[str, str]:
    used = point.resources
    rows: Sequence[tuple[str, float | None, Callable[[float], str]]] = (
        ("whole copy, ms a step", used.copy_s, lambda s: f"{1000 * s:.1f}"),
        ("host's launch time, ms a step", used.launch_s, lambda s: f"{1000 * s:.1f}"),
        ("GPU utilisation", used.gpu_utilization, "{:.0%}".format),
        ("GPU memory", used.gpu_memory_bytes, size),
        ("cores used", used.cores_used, "{:.1f}".format),
        ("throttled by the CPU quota", used.throttled_share, "{:.0%}".format),
        ("peak memory (PSS)", used.pss_bytes, size),
        ("peak growth of /dev/shm", used.shared_bytes, size),
        ("read from storage", used.read_bytes_per_s, lambda rate: f"{size(rate)}/s"),
        ("first batch", used.first_batch_s, duration),
        ("stall at an epoch's start", used.epoch_start_s, duration),
    )
    return {name: show(value) for name, value, show in rows if value is not None}
