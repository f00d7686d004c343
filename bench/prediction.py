"""The what-if model's error: predict two cores from a run that is pinned to one. Linux only."""

import os
from contextlib import closing
from statistics import median

from harness import Targets, arguments
from loadbench.advise.supply import Costs
from loadbench.measure.runner import Runner
from loaders import Bench, prepared


def main() -> None:
    args, targets = arguments(__doc__).parse_args(), Targets()
    cpus = sorted(os.sched_getaffinity(0))
    with prepared(args.photos) as two, closing(Runner()) as runner:
        one = Bench(two.root, runner)  # Its servers start on one core, and stay there.
        for name in ("imagefolder", "webdataset", "tfds", "dali", "turbo"):
            ratios = []
            for _ in range(args.rounds):
                os.sched_setaffinity(0, cpus[:1])
                costs = Costs.fit([(1, one.record(name, workers=1).measurement.usage)])
                os.sched_setaffinity(0, cpus[:2])
                ratios.append(costs.images_per_s(2) / two.record(name, workers=2).images_per_s)
            targets.check(
                f"{name}: error of the prediction, %", 100 * (median(ratios) - 1), -15, 15
            )
    targets.finish()


if __name__ == "__main__":
    main()
