"""Whether `loadbench profile` gives the right answer for six scripts whose answers are known.

The truth is the same loop timed over a whole epoch without loadbench: as written, with no loader,
and with the edits that the answer asks for.
"""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import known_script
import loadbench
from harness import Targets, arguments, interleave, ratio
from known_faults import ANSWERS, SCRIPT, write_pictures

OBSERVED_EPOCHS = 3


def profile(out: Path, *words: object) -> None:
    command = [sys.executable, "-m", "loadbench", "profile", "--out", out, *words]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    (out / "screen.txt").write_text(done.stdout + done.stderr)


def true_images_per_s(data: Path, fault: str, changes: dict[str, Any]) -> float:
    """Edit the script's loader, and time an epoch after the first."""
    edits = dict(changes)
    speeds_up = edits.pop("speed_up", False)
    if "workers" in edits:
        edits["num_workers"] = edits.pop("workers")
    loader = known_script.make_loader(data, fault, **edits)
    if speeds_up:
        loader = loadbench.speed_up(loader)
    training = known_script.Training(fault)
    if loader.persistent_workers:
        training.epoch(loader)
    return training.epoch(loader)


def check_script(targets: Targets, data: Path, fault: str, out: Path, budget: str) -> None:
    profile(out, "--budget", budget, SCRIPT, data, fault)
    report = loadbench.load_report(out).to_dict()
    changes: dict[str, Any] = {}
    for step in report["recommendations"]:
        changes |= step["changes"]
    print(f"\n{fault}: {report['verdict']}, {report['cause']}, {changes}")

    def check_error(name: str, value: float, truth: float, percent: float) -> None:
        label = f"{fault}: {name} {value:.4g} against {truth:.4g}, error in %"
        targets.check(label, 100 * (value / truth - 1), low=-percent, high=percent)

    answer = ANSWERS[fault]
    targets.check(f"{fault}: right verdict and cause", answer.is_given_by(report), low=1)
    is_advice_due = answer.verdict == "input-bound"
    targets.check(f"{fault}: advice just where it is due", bool(changes) == is_advice_due, low=1)
    baseline = report["baseline"]
    ceiling = known_script.Training(fault).ceiling_images_per_s()
    check_error("ceiling", baseline["ceiling_images_per_s"], ceiling, percent=5)
    as_written = true_images_per_s(data, fault, {})
    check_error("throughput", baseline["images_per_s"], as_written, percent=5)
    if changes:
        gain = report["recommendations"][-1]["after"]["value"] / baseline["images_per_s"]
        check_error("gain", gain, true_images_per_s(data, fault, changes) / as_written, percent=10)


def check_observing(targets: Targets, data: Path, folder: Path, rounds: int) -> None:
    rates_file = folder / "rates.json"
    script = [
        SCRIPT,
        data,
        known_script.READY,
        "--epochs",
        OBSERVED_EPOCHS,
        "--rates-file",
        rates_file,
    ]

    def images_per_s(observed: bool) -> float:
        if observed:
            profile(Path(tempfile.mkdtemp(dir=folder)), "--observe", *script)
        else:
            subprocess.run([sys.executable, *map(str, script)], check=True)
        return median(json.loads(rates_file.read_text()))

    cases = {"bare": partial(images_per_s, False), "observed": partial(images_per_s, True)}
    rates = interleave(cases, rounds)
    added = ratio(rates["bare"], rates["observed"]) - 1
    targets.check("time that --observe adds to a 20 ms step, %", 100 * added, high=1)


def main() -> None:
    parser = arguments(__doc__, photos=False, rounds=1)
    parser.add_argument("--only", nargs="+", choices=[*ANSWERS, "observe"])
    parser.add_argument("--budget", default="25s", help="for each script")
    parser.add_argument("--keep", type=Path, help="a new folder for the results")
    args = parser.parse_args()
    targets = Targets()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        data = folder / "pictures"
        write_pictures(data)
        for name in args.only or [*ANSWERS, "observe"]:
            if name == "observe":
                check_observing(targets, data, folder, args.rounds)
            else:
                check_script(targets, data, name, folder / name, args.budget)
    targets.finish()


if __name__ == "__main__":
    main()
