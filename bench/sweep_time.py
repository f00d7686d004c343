"""How long the default commands take, and where the time goes. The limits are for two cores."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from harness import Targets, arguments
from loadbench.report.document import advise
from loadbench.schema import results

LOADBENCH = (sys.executable, "-m", "loadbench")
PROVISIONAL = "Provisional answer"
# Name: flags, and the most seconds that the sweep may take.
SWEEPS = {"every backend": ((), 130), "tfds": (("--backend", "tfds"), 60)}
PROVISIONAL_LIMIT_S = 30


def help_s() -> float:
    started = time.perf_counter()
    subprocess.run([*LOADBENCH, "--help"], capture_output=True, check=True)
    return time.perf_counter() - started


def timed_sweep(photos: Path, flags: tuple[str, ...], root: Path) -> tuple[float, dict[float, str]]:
    """Sweep with an empty cache. Return the seconds taken, and the provisional answers by time."""
    command = [*LOADBENCH, "sweep", photos, *flags, "--out", root / "out"]
    variables = os.environ | {"LOADBENCH_CACHE": str(root / "cache")}
    progress = {}
    started = time.perf_counter()
    with subprocess.Popen(
        command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        for line in process.stderr:
            progress[time.perf_counter() - started] = line
    if process.returncode:
        sys.exit("".join(progress.values()))
    answers = {at_s: line for at_s, line in progress.items() if PROVISIONAL in line}
    return time.perf_counter() - started, answers


def windows_s(swept: results.Results) -> float:
    measurements = [record.measurement for record in swept.records if record.measurement]
    return sum(sum(each.steps.durations_s) for each in measurements if each.steps)


def main() -> None:
    args = arguments(__doc__).parse_args()
    targets = Targets()
    targets.check("--help, seconds", median(help_s() for _ in range(args.rounds)), high=0.3)
    for name, (flags, limit_s) in SWEEPS.items():
        with tempfile.TemporaryDirectory() as root:
            total_s, answers = timed_sweep(args.photos, flags, Path(root))
            swept = results.load(Path(root, "out"))
        pick = advise(swept).best
        print(f"{name}: {len(swept.records)} trials; the pick is {pick.label}")
        targets.check("  the sweep, seconds", total_s, high=limit_s)
        targets.check(
            "  the first provisional answer, seconds",
            min(answers, default=total_s),
            high=PROVISIONAL_LIMIT_S,
        )
        agreeing = [at_s for at_s, line in answers.items() if f"{pick.label}," in line]
        targets.check("  the first that names the pick's loader", min(agreeing, default=total_s))
        targets.check("  the share of the time in timed windows", windows_s(swept) / total_s)
    targets.finish()


if __name__ == "__main__":
    main()
