"""How `make gpu-check` runs and judges its parts. CI runs the real parts with DEVICE=cpu."""

import json
import math
import time
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import psutil
import pytest

from command import HANG_S

BENCH = Path(__file__).parents[3] / "bench"

TOY_PARTS = """
import os, subprocess, sys
from gpu.context import Context, Skip, read_checks

def crashes(context):
    context.expect("before the crash", True)
    os._exit(3)

def goes_on_after_an_error(context):
    with context.attempt("first"):
        raise ValueError("a | b")
    context.expect("second", True)

def lacks_a_library(context):
    raise Skip("it is not installed")

def checks_nothing(context):
    pass

def passes(context):
    context.expect("it holds", True)

def hangs(context):
    child = subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"])
    context.expect("before the hang", True, pid=child.pid)
    child.wait()

class EndsAtFirstCheck(Context):
    def seconds_left(self):
        return 0 if read_checks(self.folder) else 1
"""
ABOUT = {
    "gpu": "a GPU",
    "started": "noon",
    "machine": {"cores": 2, "versions": {"python": "3.12", "torch": "2.11"}},
}


@pytest.fixture(autouse=True)
def importable(tmp_path, monkeypatch):
    (tmp_path / "toy_parts.py").write_text(TOY_PARTS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(BENCH)


@pytest.fixture
def context(tmp_path):
    from gpu.context import Context

    context = Context("part", "cuda", tmp_path, deadline=math.inf)
    context.folder.mkdir()
    return context


def statuses(context):
    from gpu.context import read_checks

    return [check.status for check in read_checks(context.folder)]


def test_no_part_stops_the_rest_and_only_a_sound_one_passes(tmp_path):
    from gpu import page
    from gpu.outcomes import Outcome
    from gpu.parts import Part
    from gpu.process import run_parts

    expected = {
        "crashes": "failed",
        "goes_on_after_an_error": "failed",
        "lacks_a_library": "skipped",
        "checks_nothing": "failed",
        "passes": "passed",
    }
    toys = import_module("toy_parts")
    parts = [Part(name, name, getattr(toys, name), weight=1) for name in expected]
    outcomes = {name: Outcome(name, name) for name in expected}
    saved = []

    def save():
        page.write(tmp_path, ABOUT, list(outcomes.values()))
        saved.append(json.loads((tmp_path / page.JSON_FILE).read_text()))

    run_parts(parts, outcomes, "cuda", tmp_path, math.inf, save)

    assert saved[0]["parts"][-1]["status"] == "unfinished"
    assert not any(document["ok"] for document in saved)
    assert {part["name"]: part["status"] for part in saved[-1]["parts"]} == expected
    crashed, went_on, *_ = saved[-1]["parts"]
    assert [check["status"] for check in crashed["checks"]] == ["passed", "failed"]
    assert [check["status"] for check in went_on["checks"]] == ["failed", "passed"]
    text = (tmp_path / page.PAGE_FILE).read_text()
    assert "1 passed, 3 failed, 1 skipped" in text
    assert "| skipped | it is not installed |" in text
    assert r"ValueError: a \| b" in text


@pytest.mark.needs("linux")
def test_a_part_that_runs_out_of_time_keeps_its_checks_and_leaves_no_process(tmp_path):
    from gpu.outcomes import Outcome
    from gpu.parts import Part
    from gpu.process import RunningPart

    toys = import_module("toy_parts")
    outcome = Outcome("hangs", "hangs")
    context = toys.EndsAtFirstCheck("hangs", "cuda", tmp_path, deadline=0)
    part = RunningPart(Part("hangs", "hangs", toys.hangs, 1), context, outcome, save=lambda: None)
    while not part.is_over():
        time.sleep(0.01)
    part.finish()
    assert outcome.status == "unfinished"
    assert [check.status for check in outcome.checks] == ["passed", "unfinished"]
    give_up = time.monotonic() + HANG_S
    while is_running(outcome.checks[0].evidence["pid"]):
        assert time.monotonic() < give_up
        time.sleep(0.01)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_rates_are_judged_in_both_directions_and_only_on_a_gpu(context):
    for rate in (960, 975, 1025, 1040):
        context.compare("rate", rate, 1000, within=0.03)
    replace(context, device="cpu").compare("rate", 1000, 1000, within=0.03)
    assert statuses(context) == ["failed", "passed", "passed", "failed", "measured"]


def test_a_job_fails_with_any_verdict_but_its_own(context):
    from gpu import known

    point = {"verdict": "compute-bound", "ceiling_share": {"value": 1.0}}
    for job in known.JOBS:
        known.judge(context, job, point)
    assert statuses(context) == ["failed", "passed", "failed", "failed"]


def test_a_run_in_which_nothing_passed_is_no_success():
    from gpu.outcomes import Outcome, Status, succeeded

    unjudged = [Outcome("a", "a", Status.SKIPPED), Outcome("b", "b", Status.MEASURED)]
    assert not succeeded(unjudged)
    assert succeeded([*unjudged, Outcome("c", "c", Status.PASSED)])


def test_a_part_brings_those_that_it_needs():
    from gpu.parts import PARTS
    from gpu_check import choose

    assert [part.name for part in choose(PARTS, ["emulator"])] == ["sweep", "emulator"]
    assert choose(PARTS, []) == list(PARTS)
