"""Real processes that really fail."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import faulty_backend
from command import QUICK, arguments, loadbench

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the faults are Linux's")
FAULTY = ("--backend", "faulty", "--loader-only", "--workers", "1", *QUICK)


@pytest.fixture
def env(tmp_path):
    (tmp_path / "pids").mkdir()
    return {"PYTHONPATH": faulty_backend.install(tmp_path), "FAULTY_MARKER": str(tmp_path / "pids")}


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def leftovers(pids):
    shared = [file for pid in pids for file in Path("/dev/shm").glob(f"torch_{pid}_*")]
    return [*filter(running, pids), *shared]


def test_each_fault_is_recorded_with_its_cause_and_the_sweep_goes_on(folder, tmp_path, env):
    faults = f"fault={','.join(faulty_backend.FAULTS)}"
    options = (
        "--set",
        faults,
        "--set",
        "decoder=pillow",
        "--timeout",
        "8",
        "--out",
        tmp_path / "out",
    )
    loadbench("sweep", folder, *FAULTY, *options, env=env)
    records = json.loads((tmp_path / "out/results.json").read_text())["records"]
    by_fault = {r["trial"]["setting"]["pipeline"]["options"].get("fault"): r for r in records}
    assert {fault: record["status"] for fault, record in by_fault.items() if fault} == {
        "none": "ok",
        "hang": "timeout",
        "segfault": "crashed",
        "kill": "crashed",
        "memory": "host-memory",
        "gpu": "gpu-memory",
        "worker": "lost-worker",
        "bus": "shared-memory",
        "error": "error",
        "huge": "skipped",
        "slow": "ok",
    }
    assert by_fault["error"]["failure"]["cause"] == "ValueError: no such sample"
    assert "faulty_backend.py" in by_fault["segfault"]["failure"]["log"]
    assert "--shm-size" in by_fault["huge"]["failure"]["remedy"]
    pids = [int(name) for name in os.listdir(env["FAULTY_MARKER"])]
    assert len(pids) == 2
    assert not leftovers(pids)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_sweep_leaves_nothing_and_resumes(folder, tmp_path, env, ending):
    out = tmp_path / "out"
    options = (
        "--set",
        "fault=none,hang",
        "--set",
        "decoder=pillow",
        "--timeout",
        "4",
        "--out",
        out,
    )
    command = arguments("sweep", folder, *FAULTY, *options)
    with subprocess.Popen(
        command, env=os.environ | env, stderr=subprocess.PIPE, start_new_session=True
    ) as sweep:
        until(lambda: len(os.listdir(env["FAULTY_MARKER"])) == 2)
        pids = [child.pid for child in psutil.Process(sweep.pid).children(recursive=True)]
        os.killpg(sweep.pid, ending)
        assert b"Traceback" not in sweep.stderr.read()
    until(lambda: not leftovers(pids))
    before = json.loads((out / "results.json").read_text())
    assert before["records"]
    assert not before["finished"]

    assert "already holds results" in loadbench("sweep", folder, "--out", out, status=2).stderr
    assert (
        "seed differs"
        in loadbench("sweep", "--resume", "--out", out, "--seed", "5", status=2).stderr
    )
    loadbench("sweep", "--resume", "--out", out, env=env)
    after = json.loads((out / "results.json").read_text())
    assert after["finished"]
    assert after["records"][: len(before["records"])] == before["records"]
    keys = [json.dumps([record["trial"], record["round"]]) for record in after["records"]]
    assert len(set(keys)) == len(keys) > len(before["records"])


def test_a_broken_library_is_not_called_missing(folder, env):
    done = loadbench("run", folder, "--backend", "broken", env=env, status=1)
    assert "installed but broken (ImportError: libfaulty.so" in done.stderr


def test_a_failed_run_still_prints_its_json(folder, env):
    done = loadbench("run", folder, *FAULTY, "--set", "fault=error", "--json", env=env, status=1)
    assert json.loads(done.stdout).items() >= {"status": "error", "images_per_s": None}.items()
