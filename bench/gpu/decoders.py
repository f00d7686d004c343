"""nvjpeg against turbo: alone, and beside a model, with which nvjpeg must share the GPU."""

from gpu.context import Context, Json
from gpu.outcomes import Status
from gpu.resnet import fastest_amp, most_workers
from gpu.suites import require_backend

BACKENDS = ("nvjpeg", "turbo")
GPU_WINDOW_S = 1.0


def run(context: Context) -> None:
    for name in BACKENDS:
        require_backend(name)
    # On shards, so that the stock loader does not join the sweeps as their baseline.
    shards = context.folder / "shards"
    context.loadbench(
        "shard", context.pictures, shards, "--format", "webdataset"
    ).check_returncode()

    size = context.size
    words = ("sweep", shards, "--exhaustive")
    flags = {
        "device": context.device,
        "backend": ",".join(BACKENDS),
        "workers": most_workers(),
        "pin_memory": "on",
        "batch_size": size.batch_size,
        "image_size": size.image_size,
        "seconds": min(size.window_s, GPU_WINDOW_S),
    }
    with context.attempt("alone"):
        report = context.measure("alone", *words, "--loader-only", repeats=size.repeats, **flags)
        _compare(context, "alone", report)
    with context.attempt("training"):
        flags |= {"model": size.model, "channels_last": "on", "amp": "off", "tf32": "off"}
        if context.on_gpu:
            flags["amp"] = fastest_amp()
        _compare(context, "training", context.measure("training", *words, repeats=1, **flags))


def _compare(context: Context, label: str, report: Json) -> None:
    context.expect_no_problems(f"No trial failed, {label}", report)
    nvjpeg, turbo = (_fastest(report, name) for name in BACKENDS)
    ratio = nvjpeg["images_per_s"] / turbo["images_per_s"]
    detail = f"{ratio:.2f}: nvjpeg {_figures(nvjpeg)}; turbo {_figures(turbo)}"
    context.record(
        f"nvjpeg / turbo, {label}", Status.MEASURED, detail, ratio=ratio, nvjpeg=nvjpeg, turbo=turbo
    )


def _fastest(report: Json, backend: str) -> Json:
    for point in report["measured"]:
        if point["backend"] == backend:
            return point
    raise RuntimeError(f"{backend} was not measured.")


def _figures(point: Json) -> str:
    return f"{point['images_per_s']:,.0f} images/s on {point['resources']['cores_used']:.1f} cores"
