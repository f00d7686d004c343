"""Two real gloo ranks on loopback."""

import json
import os
import socket
import subprocess

import psutil
import pytest

import faulty_backend
from command import QUICK, arguments, loadbench
from pictures import numbered_folder

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
SMALL = ("--model", "squeezenet1_1", *QUICK)


def report(out):
    return json.loads(loadbench("report", out, "--format", "json").stdout)


def by_hand(rank, port, *words, env=None):
    """A rank with torchrun's variables and no torchrun, which would end the others itself."""
    variables = {
        "RANK": rank,
        "WORLD_SIZE": 2,
        "LOCAL_RANK": 0,
        "GROUP_RANK": rank,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
    }
    environment = os.environ | LOOPBACK | (env or {}) | {k: str(v) for k, v in variables.items()}
    return subprocess.Popen(arguments(*words), env=environment, stderr=subprocess.PIPE, text=True)


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_scale_on_real_ddp(tmp_path):
    options = ("--device", "cpu", "--link-speed", "1Gbit", "--skip-remedies", "--out", tmp_path)
    done = loadbench("scale", "--nproc", 2, *SMALL, *options, env=LOOPBACK)
    scaling = report(tmp_path)["scaling"]
    assert [scope["ranks"] for scope in scaling["scopes"]] == [1, 2]
    assert (scaling["links"][0]["gradient_bytes"], scaling["links"][0]["library"]) == (
        4 * 1_235_496,
        "gloo",
    )
    assert [forecast["nodes"] for forecast in scaling["forecasts"]] == [2, 4]
    assert done.stdout.count("The job gets") == 1  # Rank 0 alone speaks.


def test_an_emulated_step_of_no_length_is_communication_bound_and_gets_its_remedies(tmp_path):
    loadbench(
        "scale",
        "--nproc",
        2,
        *SMALL,
        "--emulate",
        "1e6",
        "--repeats",
        2,
        "--out",
        tmp_path,
        env=LOOPBACK,
    )
    found = report(tmp_path)
    assert (found["verdict"], found["problems"]) == ("communication-bound", [])
    assert len(found["scaling"]["remedies"]) == 5
    assert any("does not predict NCCL" in note for note in found["notes"])


def test_a_sweep_runs_every_backend_on_two_ranks(folder, tmp_path):
    options = ("--emulate", 50, "--workers", 1, "--set", "decoder=pillow", "--out", tmp_path)
    loadbench("sweep", folder, "--nproc", 2, *SMALL, *options, env=LOOPBACK)
    found = report(tmp_path)
    assert (found["world_size"], found["problems"]) == (2, [])
    assert {point["backend"] for point in found["measured"] if len(point["ranks"]) == 2} == {
        "imagefolder",
        "webdataset",
        "tfds",
        "dali",
        "turbo",
    }
    assert found["machine"]["cores"] <= found["machine"]["cpus"] / 2


def test_a_slow_loader_and_a_crashed_trial_are_blamed_on_their_rank(folder, tmp_path, port):
    env = {"PYTHONPATH": faulty_backend.install(tmp_path)}
    options = (
        "--backend",
        "faulty",
        "--set",
        "fault=slow,segfault,hang",
        "--timeout",
        10,
        "--set",
        "decoder=pillow",
        "--emulate",
        400,
        "--workers",
        1,
    )
    command = ("sweep", folder, *SMALL, *options, "--exhaustive", "--out", tmp_path / "out")
    ranks = [by_hand(rank, port, *command, env=env | {"FAULTY_RANK": "1"}) for rank in range(2)]
    assert [(rank.communicate(timeout=200), rank.returncode)[1] for rank in ranks] == [0, 0]
    found = report(tmp_path / "out")
    (slow,) = [point for point in found["measured"] if point["backend"] == "faulty"]
    assert (slow["verdict"], slow["straggler"]) == ("input-bound", 1)
    assert slow["ranks"][0]["others_wait"] > slow["ranks"][0]["data_wait"]
    stuck, crashed = sorted(problem["cause"] for problem in found["problems"])
    assert stuck.startswith("on rank 1, its loader gave no batch")
    assert crashed.startswith("on rank 1, its process ended with signal 11")


def test_a_rank_that_never_joins_is_named(folder, port):
    alone = by_hand(0, port, "run", folder, "--timeout", 2)
    assert "rank 1 did not join within 2.0 s" in alone.communicate(timeout=100)[1]
    assert alone.returncode == 1


def test_a_rank_with_other_data_ends_all_ranks(folder, tmp_path, port):
    paths = (folder, numbered_folder(tmp_path, 7))
    ranks = [
        by_hand(rank, port, "run", path, *QUICK, "--loader-only") for rank, path in enumerate(paths)
    ]
    for rank in ranks:
        assert "rank 1 sees other data than rank 0 (7 samples" in rank.communicate(timeout=100)[1]


def test_a_rank_that_dies_is_named_and_finished_trials_are_kept(folder, tmp_path, port):
    command = (
        "run",
        folder,
        *SMALL,
        "--emulate",
        400,
        "--repeats",
        50,
        "--timeout",
        15,
        "--out",
        tmp_path,
    )
    first, second = (by_hand(rank, port, *command) for rank in range(2))
    next(line for line in first.stderr if line.startswith("train"))
    below = psutil.Process(second.pid).children(recursive=True)
    second.kill()
    assert "rank 1 has been silent" in first.communicate(timeout=100)[1]
    assert json.loads((tmp_path / "results.json").read_text())["records"][0]["status"] == "ok"
    second.communicate()
    assert not [each for each in below if each.is_running() and each.status() != "zombie"]
