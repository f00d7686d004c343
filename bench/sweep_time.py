"""How long the default commands take. The limits are for two cores."""

import subprocess
import sys
import tempfile
import time
from statistics import median

from harness import Targets, arguments


def seconds(*words) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "loadbench", *words], capture_output=True, check=True)
    return time.perf_counter() - started


def main() -> None:
    args, targets = arguments(__doc__).parse_args(), Targets()
    targets.check(
        "--help, seconds", median(seconds("--help") for _ in range(args.rounds)), high=0.3
    )
    with tempfile.TemporaryDirectory() as out:
        targets.check(
            "sweep --backend tfds, seconds",
            seconds("sweep", "--backend", "tfds", "--out", f"{out}/one"),
            high=120,
        )

        targets.check(
            "sweep of every backend, seconds",
            seconds("sweep", args.photos, "--out", f"{out}/all"),
            high=360,
        )
    targets.finish()


if __name__ == "__main__":
    main()
