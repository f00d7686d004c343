"""A real sweep, and the two parts that are set against it: a hand-written loop and the emulator."""

import math
from pathlib import Path

import loadbench
from gpu.context import Context, Json, Skip
from gpu.outcomes import Status
from loadbench.system.cpu import usable_cores
from loadbench.util.formatting import count, flag_value

LOOP_TOLERANCE = 0.03
EMULATOR_TOLERANCE = 0.05
# The hand-written loop runs once, so its window is this many times a trial's.
LOOP_WINDOWS = 3
# A sweep's last trial and its reports may take this long after its budget.
OVERRUN_S = 20
MIN_BUDGET_S = 10
MAX_WORKERS = 16


def most_workers() -> int:
    """Leave a core for the training loop, and one for the thread that pins memory."""
    return min(max(usable_cores() - 2, 2), MAX_WORKERS)


def fastest_amp() -> str:
    """Choose bf16 from Ampere on, and fp16 before that. NVML is asked, as torch starts CUDA."""
    import pynvml

    pynvml.nvmlInit()
    major, _ = pynvml.nvmlDeviceGetCudaComputeCapability(pynvml.nvmlDeviceGetHandleByIndex(0))
    return "bf16" if major >= 8 else "fp16"


def sweep(context: Context) -> None:
    size = context.size
    axes = {"workers": [0, 1], "channels_last": [False, True]}
    if context.on_gpu:
        axes["workers"] = [most_workers() // 2, most_workers()]
        axes["pin_memory"] = [False, True]
        axes["amp"] = ["off", fastest_amp()]
    flags = {"amp": "off", "tf32": "off"}  # The hand-written loop leaves TF32 at its default.
    flags |= {axis: ",".join(map(flag_value, values)) for axis, values in axes.items()}
    report = context.measure(
        "sweep",
        "sweep",
        context.pictures,
        device=context.device,
        model=size.model,
        image_size=size.image_size,
        batch_size=size.batch_size,
        # The stock pipeline alone, since that is what the hand-written loop loads with.
        backend="imagefolder",
        normalize="workers",
        set="decoder=pillow",
        # The search might never try pageable memory, but it always measures its baseline.
        current=f"workers={axes['workers'][0]},pin_memory=off",
        seconds=size.window_s,
        repeats=size.repeats,
        budget=max(round(context.seconds_left() - OVERRUN_S), MIN_BUDGET_S),
        **flags,
    )
    context.expect_no_problems("No trial failed", report)
    for axis, values in axes.items():
        tried = _values_measured(report, axis)
        detail = ", ".join(map(flag_value, sorted(tried)))
        context.expect(f"It varied {axis}", len(tried) >= len(values), detail)
    for point in report["measured"]:
        detail = f"{point['images_per_s']:,.0f} images/s, {point['verdict']}"
        context.record(_name(point), Status.MEASURED, detail, point=point)


def loop(context: Context) -> None:
    points = _extremes(context, _measured(context))

    from gpu import hand_loop

    size = context.size
    for point in points:
        with context.attempt(_name(point)):
            rate = hand_loop.images_per_s(
                context.pictures / "train",
                device=context.device,
                model_name=size.model,
                image_size=size.image_size,
                batch_size=point["batch_size"],
                workers=point["workers"],
                pin_memory=point["pin_memory"],
                channels_last=point["channels_last"],
                amp=point["amp"],
                seconds=LOOP_WINDOWS * size.window_s,
            )
            context.compare(_name(point), point["images_per_s"], rate, LOOP_TOLERANCE, point=point)


def emulator(context: Context) -> None:
    points = _measured(context)
    if context.on_gpu:  # The emulator says that it cannot show the cost of pageable memory.
        points = [point for point in points if point["pin_memory"]]
    for number, point in enumerate(_extremes(context, points)):
        with context.attempt(_name(point)):
            emulated = _emulate(context, f"emulated-{number}", point)
            ceiling = emulated["ceiling_images_per_s"]
            context.expect(
                f"It took the ceiling of {_name(point)}",
                math.isclose(ceiling, point["ceiling_images_per_s"]),
                f"{ceiling:,.0f} images/s",
            )
            context.compare(
                _name(point),
                emulated["images_per_s"],
                point["images_per_s"],
                EMULATOR_TOLERANCE,
                point=point,
                emulated=emulated,
            )


def _emulate(context: Context, label: str, point: Json) -> Json:
    report = context.measure(
        label,
        "run",
        context.pictures,
        emulate=_sweep_folder(context),
        backend="imagefolder",
        workers=point["workers"],
        batch_size=point["batch_size"],
        amp=point["amp"],
        channels_last=flag_value(point["channels_last"]),
        seconds=context.size.window_s,
        repeats=1,
    )
    return report["best"]


def _sweep_folder(context: Context) -> Path:
    return context.scratch / "sweep" / "sweep"


def _measured(context: Context) -> list[Json]:
    """List what the sweep measured end to end, the fastest first. It need not have finished."""
    folder = _sweep_folder(context)
    if not (folder / "results.json").exists():
        raise Skip("the sweep left no results")
    return loadbench.load_report(folder).to_dict()["measured"]


def _extremes(context: Context, points: list[Json]) -> list[Json]:
    """Pick the fastest and the slowest setting. The small version has time for one."""
    if not points:
        raise Skip("the sweep measured no setting that could be compared")
    if len(points) == 1 or not context.on_gpu:
        return points[:1]
    return [points[0], points[-1]]


def _values_measured(report: Json, axis: str) -> set[object]:
    """Gather an axis's values from the settings that ran whole, and from the parts timed alone."""
    rows = list(report["measured"])
    rows += [each["compute"] for each in report["ceilings"] if each["images_per_s"]]
    for loader in report["loaders"]:
        rows += loader["supply"]
    return {row[axis] for row in rows if axis in row}


def _name(point: Json) -> str:
    words = [count(point["workers"], "worker"), "fp32" if point["amp"] == "off" else point["amp"]]
    words += [axis for axis in ("pin_memory", "channels_last") if point[axis]]
    return ", ".join(words)
