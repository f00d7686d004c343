"""`loadbench profile` on scripts whose answer is known."""

import json

import loadbench
from gpu.context import Context, Json
from known_faults import ANSWERS, SCRIPT, write_pictures

GPU_BUDGET = "15s"
CPU_BUDGET = "2s"
WITHIN = 0.05


def run(context: Context) -> None:
    write_pictures(context.folder / "pictures")
    faults = ["sleeping-transform"]
    if context.on_gpu:
        faults.append("none")
    for fault in faults:
        with context.attempt(fault):
            _check(context, fault)


def _check(context: Context, fault: str) -> None:
    report = _profile(context, fault)
    cause = report["cause"]
    detail = f"called {report['verdict']}"
    if cause:
        detail += f", because of {cause['name']}"
    context.expect(fault, ANSWERS[fault].is_given_by(report), detail, cause=cause)
    ceiling = report["baseline"]["ceiling_images_per_s"]
    truth = json.loads((context.folder / f"{fault}.json").read_text())
    context.compare(f"{fault}: the ceiling", ceiling, truth, WITHIN)
    if context.on_gpu and cause:
        gains = [step["gain"] for step in report["recommendations"]]
        is_measured = bool(gains) and gains[0]["basis"] == "measured"
        context.expect(f"{fault}: a fix is measured live", is_measured, gains=gains)


def _profile(context: Context, fault: str) -> Json:
    out = context.folder / fault
    budget = CPU_BUDGET
    if context.on_gpu:
        budget = GPU_BUDGET
    script = [SCRIPT, context.folder / "pictures", fault, "--device", context.device]
    script += ["--ceiling-file", context.folder / f"{fault}.json"]
    done = context.loadbench("profile", "--budget", budget, "--out", out, *script)
    print(done.stdout, flush=True)
    done.check_returncode()
    return loadbench.load_report(out).to_dict()
