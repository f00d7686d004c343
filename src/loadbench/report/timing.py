"""The report's section on where the time goes."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

from loadbench.analysis.point import Point
from loadbench.report import cluster, phrases
from loadbench.report.blocks import Block, Chart, Paragraph, Table
from loadbench.report.document import Advice
from loadbench.report.loop_cause import stage_name
from loadbench.util.formatting import duration, size

# A smaller loss would be shown as 0%.
MIN_SHOWN_LOSS = 0.005
_LOSS_NAMES = {"contention": "contention with the loader", "communication": "the network"}


def time_spent(advice: Advice) -> Iterator[Block]:
    """Show what a step's time and the loader's CPU time go to, and what storage can give."""
    basis = "emulated" if advice.emulated else "measured"
    yield Chart("step", f"A step's time in each setting that ran end to end ({basis}).")
    yield Chart(
        "stages",
        "CPU cost by stage (measured). Where a library fuses augmenting and collating, "
        "they count as one.",
    )
    yield from _step_table(advice)
    yield from cluster.rank_waits(advice)
    yield from _stage_table(advice)
    yield from _storage_speed(advice)


def _step_table(advice: Advice) -> Iterator[Table]:
    """Set the baseline's figures beside the best setting's."""
    points = _points_by_heading(advice)
    columns = [
        _step_rows(point) | _launch_rows(point, advice) | _resource_rows(point)
        for point in points.values()
    ]
    names = dict.fromkeys(chain.from_iterable(columns))
    rows = []
    for name in names:
        cells = [column.get(name, "–") for column in columns]
        rows.append([name, *cells])
    if rows:
        yield Table(["", *points], rows)


def _points_by_heading(advice: Advice) -> dict[str, Point]:
    """Pick those of the baseline and the best setting that ran end to end."""
    points = {}
    if advice.baseline and advice.baseline.trials:
        points["baseline"] = advice.baseline
    if advice.best and advice.best.trials:
        points["best"] = advice.best
    if len({point.setting for point in points.values()}) != 1:
        return points
    # A lone column has nothing to be told from, so its heading says how it was found.
    point = next(iter(points.values()))
    if advice.best is None:
        return {"": point}
    return {advice.best.basis: point}


def _stage_table(advice: Advice) -> Iterator[Table]:
    if advice.loop and advice.loop.diagnosis and advice.loop.diagnosis.stages:
        cells = [
            [stage_name(stage), f"{1000 * stage.cpu_s:.2f}", f"{1000 * stage.wait_s:.2f}"]
            for stage in advice.loop.diagnosis.stages
        ]
        yield Table(["As written, ms an image (measured)", "computing", "waiting"], cells)
        return
    rows = []
    for loader in advice.loaders:
        costs = [f"{stage} {1000 * cpu_s:.2f}" for stage, cpu_s in loader.stage_cpu_s.items()]
        if costs:
            rows.append([loader.label, ", ".join(costs)])
    if rows:
        yield Table(["Loader", "CPU ms per image, by stage (measured)"], rows, text_columns=2)


def _storage_speed(advice: Advice) -> Iterator[Paragraph]:
    storage = advice.storage
    if storage is None or advice.remote:
        return
    source = "storage"
    if not storage.uncached:
        source = "cache, as eviction was not confirmed"
    needed_bytes_per_s = 0.0
    if advice.best:
        needed_bytes_per_s = advice.best.images_per_s * advice.data.bytes_per_image
    yield Paragraph(
        f"The source ({storage.file_system}) gave {size(storage.random_bytes_per_s)}/s in "
        f"small random reads and {size(storage.sequential_bytes_per_s)}/s in order, to "
        f"{storage.readers} readers, from {source}. Uncached, "
        f"the best setting needs {size(needed_bytes_per_s)}/s."
    )


def _step_rows(point: Point) -> dict[str, str]:
    total_s = sum(point.step_s.values())
    rows = {}
    for phase, seconds in point.step_s.items():
        name = phrases.PHASES.get(phase, phase)
        rows[f"{name}, ms a step"] = f"{1000 * seconds:,.1f} ({seconds / total_s:.0%})"
    for cause, name in _LOSS_NAMES.items():
        loss = point.losses.get(cause, 0)
        if loss >= MIN_SHOWN_LOSS:
            rows[f"lost to {name}"] = f"{loss:.0%}"
    return rows


def _launch_rows(point: Point, advice: Advice) -> dict[str, str]:
    timed = point.launches
    if not timed or advice.command == "watch":  # That never runs without its loader.
        return {}
    rows = {"launching with no loader, ms a step": _milliseconds(timed.launch_s)}
    if timed.gpu_utilization is not None:
        rows["GPU utilisation with no loader"] = f"{timed.gpu_utilization:.0%}"
    return rows


def _resource_rows(point: Point) -> dict[str, str]:
    used = point.resources
    rows: Sequence[tuple[str, float | None, Callable[[float], str]]] = (
        ("whole copy, ms a step", used.copy_s, _milliseconds),
        ("launching, or blocked on the GPU, ms a step", used.launch_s, _milliseconds),
        ("GPU utilisation", used.gpu_utilization, "{:.0%}".format),
        ("JPEG decoder's utilisation", used.jpeg_utilization, "{:.0%}".format),
        ("GPU memory", used.gpu_memory_bytes, size),
        ("cores used", used.cores_used, "{:.1f}".format),
        ("pin thread's share of a core", used.pin_thread_cores, "{:.0%}".format),
        ("throttled by the CPU quota", used.throttled_share, "{:.0%}".format),
        ("peak memory (PSS)", used.pss_bytes, size),
        ("peak growth of /dev/shm", used.shared_bytes, size),
        ("read from storage", used.read_bytes_per_s, lambda rate: f"{size(rate)}/s"),
        ("first batch", used.first_batch_s, duration),
        ("stall at an epoch's start", used.epoch_start_s, duration),
    )
    return {name: show(value) for name, value, show in rows if value is not None}


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:.1f}"
