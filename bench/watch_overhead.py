"""What `watch` adds to a step, on the host, as a share of a step of 10 ms."""

import time
from functools import partial
from statistics import median

import torch

import loadbench
from harness import Targets, arguments, interleave

STEPS = 200
STEP_S = 0.01
BATCHES = [(torch.zeros(64, 3, 8, 8), torch.zeros(64))] * STEPS


def seconds(loader) -> float:
    started = time.perf_counter()
    for _ in loader:
        ends = time.perf_counter() + STEP_S
        while time.perf_counter() < ends:
            pass
    return time.perf_counter() - started


def main() -> None:
    args = arguments(__doc__, photos=False).parse_args()
    targets = Targets()
    loaders = {"bare": BATCHES, "watched": loadbench.watch(BATCHES, quiet=True)}
    times = interleave(
        {name: partial(seconds, loader) for name, loader in loaders.items()}, args.rounds
    )
    added = median(watched / bare - 1 for bare, watched in zip(*times.values(), strict=True))
    targets.check("time added to a 10 ms step, %", 100 * added, high=1)
    targets.finish()


if __name__ == "__main__":
    main()
