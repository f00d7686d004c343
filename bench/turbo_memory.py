"""turbo's memory without the cache: against stock's, and over epochs. Linux only."""

from statistics import median

import loadbench
from harness import Targets, arguments, interleave, ratio
from loadbench.system import processes
from loaders import prepared

EPOCHS = 20


def main() -> None:
    args = arguments(__doc__).parse_args()
    targets = Targets()
    with prepared(args.photos) as bench:

        def peak_mb(backend: str, **settings: str) -> float:
            peak = bench.record(backend, **settings).measurement.pss_bytes / 1e6
            bench.runner.close()  # Or the two would share the pages of their libraries.
            return peak

        cases = {
            "turbo": lambda: peak_mb("turbo"),
            "stock": lambda: peak_mb("imagefolder", normalize="workers"),
        }
        peaks = interleave(cases, args.rounds)
        loader = loadbench.create_loader(bench.root / "folder")
        sizes = []
        for _ in range(EPOCHS):
            during = [
                processes.pss_bytes(processes.tree())
                for step, _ in enumerate(loader)
                if step % 8 == 7
            ]
            sizes.append(median(during))
    label = f"peak PSS, turbo ({median(peaks['turbo']):,.0f} MB) / stock"
    targets.check(label, ratio(*peaks.values()), high=1)
    targets.check(
        f"PSS in the last 5 of {EPOCHS} epochs / epochs 2 to 6",
        median(sizes[-5:]) / median(sizes[1:6]),
        high=1.05,
    )
    targets.finish()


if __name__ == "__main__":
    main()
