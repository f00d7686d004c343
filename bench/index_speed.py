"""Indexing a folder with as many files as ImageNet, against torchvision's ImageFolder."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

from harness import Targets, arguments, interleave, ratio

FILES_PER_CLASS = 1281
# Each prints the seconds that indexing took, without its imports, and its peak memory in kB.
PROGRAM = """
import sys, time
{}
started = time.perf_counter()
{}
peak = [line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")]
print(time.perf_counter() - started, *peak)
"""
OURS = PROGRAM.format(
    "from loadbench.data.dataset import open_dataset",
    "open_dataset(sys.argv[1:], print).split('train')['folder'].load(None)",
)
PEER = PROGRAM.format("from torchvision.datasets import ImageFolder", "ImageFolder(sys.argv[1])")


def empty_files(root: Path, classes: int) -> Path:
    for label in range(classes):
        (folder := root / f"n{label:08}").mkdir(parents=True)
        (first := folder / f"n{label:08}_0.JPEG").touch()
        for number in range(1, FILES_PER_CLASS):  # Links are quicker to make, and list the same.
            os.link(first, folder / f"n{label:08}_{number}.JPEG")
    return root


def main() -> None:
    args = arguments(__doc__, photos=False, rounds=3).parse_args()
    targets = Targets()
    peaks = []
    with tempfile.TemporaryDirectory() as scratch:
        whole, tenth = (empty_files(Path(scratch, str(n)), n) for n in (1000, 100))
        time.sleep(2)  # A folder that has just changed is not cached.

        def seconds(program: str, root: Path, cache: str | None = None) -> float:
            environment = os.environ | {"LOADBENCH_CACHE": cache or tempfile.mkdtemp(dir=scratch)}
            taken, peak_kb = subprocess.check_output(
                [sys.executable, "-c", program, root], env=environment
            ).split()
            peaks.extend([int(peak_kb) / 1000] if program is OURS else [])
            return float(taken)

        cases = {
            "ours": (OURS, whole),
            "peer": (PEER, whole),
            "tenth": (OURS, tenth),
            "cached": (OURS, whole, scratch),
        }
        seconds(*cases["cached"])
        times = interleave(
            {name: partial(seconds, *case) for name, case in cases.items()}, args.rounds
        )
    targets.check(
        f"time ({median(times['ours']):.1f} s) / ImageFolder's",
        ratio(times["ours"], times["peer"]),
        high=1,
    )
    targets.check("peak memory of the process, MB", max(peaks), high=300)
    targets.check(
        "time / time for a tenth of the files", ratio(times["ours"], times["tenth"]), high=13
    )
    targets.check("time from the cache / time", ratio(times["cached"], times["ours"]))
    targets.finish()


if __name__ == "__main__":
    main()
