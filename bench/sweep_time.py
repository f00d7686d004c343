"""How long the default commands take. The limits are for two cores."""

import subprocess
import sys
import tempfile
import time
from statistics import median

from harness import Targets, arguments
from known_backend import sweep


def help_s() -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "loadbench", "--help"], capture_output=True, check=True)
    return time.perf_counter() - started


def main() -> None:
    args, targets = arguments(__doc__).parse_args(), Targets()
    targets.check("--help, seconds", median(help_s() for _ in range(args.rounds)), high=0.3)
    with tempfile.TemporaryDirectory() as out:
        targets.check("sweep --backend tfds, seconds", sweep(out, "--backend", "tfds")[1], high=120)

        targets.check("sweep of every backend, seconds", sweep(out, args.photos)[1], high=360)
    targets.finish()


if __name__ == "__main__":
    main()
