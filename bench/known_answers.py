"""Throughput, stall, verdict and knee, on workloads whose true result is known by construction."""

import tempfile
from pathlib import Path

from harness import Targets
from known_backend import shards, sweep

WORKER_IMAGES_PER_S = 400
COMMON = ("--backend", "known", "--batch-size", "16")
# Name: samples, worker counts, emulated images/s, knobs.
WORKLOADS = {
    "steady": (512, "0,1,2,3,4,8", 1400, ()),
    "deep prefetch": (512, "1,4,8", 2000, ("prefetch_factor=16",)),
    "bursty": (512, "0,1,2,4,8", 2000, ("bursty=on", "prefetch_factor=8")),
    "three batches of data": (48, "0,2,8", 1400, ()),
}
# The knee at each emulated rate. Under emulation it is never 0 workers.
KNEES = {300: 1, 1000: 3, 2300: 6, 5000: None}


def main() -> None:
    targets = Targets()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        data = {samples: shards(root, samples) for samples in (48, 512)}
        for name, (samples, workers, ceiling, knobs) in WORKLOADS.items():
            settings = [word for knob in knobs for word in ("--set", knob)]
            options = ("--workers", workers, "--emulate", ceiling, "--exhaustive", *settings)
            report, _ = sweep(root / "out", data[samples], *COMMON, *options)
            rates = []
            stalls = []
            wrong = 0
            for point in report["measured"]:
                truth = min(max(point["workers"], 1) * WORKER_IMAGES_PER_S, ceiling)
                rates.append(abs(point["images_per_s"] / truth - 1))
                stalls.append(abs(point["losses"]["wait"] - (1 - truth / ceiling)))
                wrong += point["verdict"] != (
                    "compute-bound" if truth == ceiling else "input-bound"
                )
            targets.check(f"{name}: worst throughput error, %", 100 * max(rates), high=3)
            targets.check(f"{name}: worst stall error, points", 100 * max(stalls), high=3)
            targets.check(f"{name}: wrong verdicts of {len(rates)}", wrong, high=0)
        wrong = 0
        for ceiling, truth in KNEES.items():
            report, _ = sweep(
                root / "out", data[512], *COMMON, "--workers", "0-8", "--emulate", ceiling
            )
            knee = report["loaders"][0]["knees"][0]
            print(f"knee at {ceiling} images/s: {knee['low']} to {knee['high']}, truly {truth}")
            wrong += (knee["low"], knee["high"]) != (truth, truth)
        targets.check(f"wrong or unsettled knees of {len(KNEES)}", wrong, high=0)
    targets.finish()


if __name__ == "__main__":
    main()
