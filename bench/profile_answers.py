"""Whether `loadbench profile` gives the right answer for scripts whose answers are known.

The truth is the same loop timed over whole epochs without loadbench: as written, with no loader,
and with the edits that the answer asks for, in turn.
"""

import json
import subprocess
import sys
import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import known_script
import loadbench
from harness import Targets, arguments, interleave, ratio
from known_faults import ANSWERS, SCRIPT, write_pictures
from loadbench.schema.thresholds import COMPUTE_BOUND_SHARE

OBSERVED_EPOCHS = 3
# Taking a batch costs a share of so short a step that lies near the line between two verdicts.
NEAR_THE_LINE = "none-short-steps"
SCRIPTS = [*ANSWERS, NEAR_THE_LINE]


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


def check_script(targets: Targets, data: Path, fault: str, out: Path, args: Namespace) -> None:
    profile(out, "--budget", args.budget, SCRIPT, data, fault)
    report = loadbench.load_report(out).to_dict()
    changes: dict[str, Any] = {}
    for step in report["recommendations"]:
        changes |= step["changes"]
    print(f"\n{fault}: {report['verdict']}, {report['cause']}, {changes}")
    cases = {
        "ceiling": known_script.Training(fault).ceiling_images_per_s,
        "as written": partial(true_images_per_s, data, fault, {}),
    }
    if changes:
        cases["edited"] = partial(true_images_per_s, data, fault, changes)
    truth = interleave(cases, args.rounds)

    def check_error(name: str, value: float, true: float, percent: float) -> None:
        label = f"{fault}: {name} {value:.4g} against {true:.4g}, error in %"
        targets.check(label, 100 * (value / true - 1), low=-percent, high=percent)

    if fault == NEAR_THE_LINE:
        check_side(targets, report["verdict"], ratio(truth["as written"], truth["ceiling"]))
    else:
        answer = ANSWERS[fault]
        targets.check(f"{fault}: right verdict and cause", answer.is_given_by(report), low=1)
        is_due = answer.verdict == "input-bound"
        targets.check(f"{fault}: advice just where it is due", bool(changes) == is_due, low=1)
    baseline = report["baseline"]
    check_error("ceiling", baseline["ceiling_images_per_s"], median(truth["ceiling"]), percent=5)
    check_error("throughput", baseline["images_per_s"], median(truth["as written"]), percent=5)
    if changes:
        gain = report["recommendations"][-1]["after"]["value"] / baseline["images_per_s"]
        check_error("gain", gain, ratio(truth["edited"], truth["as written"]), percent=10)


def check_side(targets: Targets, verdict: str, true_share: float) -> None:
    """The verdict must be on the side of the line that the truth is on, unless that is on it."""
    right = ["input-bound"]
    if true_share >= COMPUTE_BOUND_SHARE:
        right = ["compute-bound"]
    if abs(true_share - COMPUTE_BOUND_SHARE) < 0.02:
        right.append("borderline")
    label = f"{NEAR_THE_LINE}: {verdict} is right at {true_share:.1%} of the ceiling"
    targets.check(label, verdict in right, low=1)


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
    parser = arguments(__doc__, photos=False, rounds=3)
    parser.add_argument("--only", nargs="+", choices=[*SCRIPTS, "observe"])
    parser.add_argument("--budget", default="25s", help="for each script")
    parser.add_argument("--keep", type=Path, help="a new folder for the results")
    args = parser.parse_args()
    targets = Targets()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        data = folder / "pictures"
        write_pictures(data)
        for name in args.only or [*SCRIPTS, "observe"]:
            if name == "observe":
                check_observing(targets, data, folder, args.rounds)
            else:
                check_script(targets, data, name, folder / name, args)
    targets.finish()


if __name__ == "__main__":
    main()
