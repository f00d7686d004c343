"""`watch` on a GPU: which one it records on, and what it makes of the loop's body."""

import json
import threading
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pynvml
import pytest
import torch

import loadbench
from loadbench.profile import activity, stored
from loadbench.profile.activity import GpuActivity
from loadbench.system.gpu import Devices


class Machine:
    """Two asynchronous GPUs on a fake clock, behind torch's functions. The model is on GPU 1."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        self.busy_until = [0.0, 0.0]
        self.kernels_s = 0.0
        self.copy_s = 0.0
        self.tensor_bytes = [512, 10**9]
        self.recorded_on = set()
        self.has_utilization = True
        self.sampling = []
        for name, fake in {
            "is_initialized": lambda: True,
            "device_count": lambda: 2,
            "memory_allocated": lambda gpu: self.tensor_bytes[gpu],
            "current_stream": lambda gpu=0: gpu,
            "Event": lambda enable_timing: Event(self),
            "device": nullcontext,
        }.items():
            monkeypatch.setattr(torch.cuda, name, fake)
        target = SimpleNamespace(copy_=lambda images, non_blocking: self.queue(self.copy_s))
        monkeypatch.setattr(torch, "empty_like", lambda images, device: target)
        monkeypatch.setattr(stored, "find_devices", lambda: Devices({}))
        monkeypatch.setattr(GpuActivity, "start_sampling", self.sampling.append)
        monkeypatch.setattr(GpuActivity, "kernel_share", self.kernel_share)

    def kernel_share(self):
        if not self.has_utilization:
            return None
        return self.kernels_s / max(self.now, self.busy_until[1])

    def queue(self, seconds):
        self.busy_until[1] = max(self.now, self.busy_until[1]) + seconds

    def train(self, *, load_s=0.0, copy_s=0.0, host_s=0.0, kernel_s=0.01, synchronise=False):
        self.copy_s = copy_s
        images = torch.zeros(8, 3, 2, 2)

        def batches():
            for _ in range(500):
                self.now += load_s
                yield images, None

        watched = loadbench.watch(batches())
        for _ in watched:
            self.tensor_bytes[1] = 10**9
            self.queue(copy_s + kernel_s)
            self.kernels_s += kernel_s
            if synchronise:
                self.now = self.busy_until[1]
            self.now += host_s
            self.now = max(self.now, self.busy_until[1] - 0.1)  # The queue has an end.
        return watched


class Event:
    def __init__(self, machine):
        self.machine = machine

    def record(self, stream=0):
        self.gpu = stream
        self.machine.recorded_on.add(stream)
        self.time = max(self.machine.now, self.machine.busy_until[stream])

    def query(self):
        return self.time <= self.machine.now

    def synchronize(self):
        self.machine.now = max(self.machine.now, self.time)

    def elapsed_time(self, later):
        assert self.gpu == later.gpu
        return 1000 * (later.time - self.time)


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


def shares(watched):
    figures = watched.figures()
    return [figures[f"{name}_share"] for name in ("wait", "kernel", "copy", "host")]


@pytest.mark.parametrize(
    ("loop", "expected", "verdict"),
    [
        ({"load_s": 0.004, "host_s": 0.004}, [0, 1, 0, 0], "compute-bound"),
        ({"host_s": 0.001, "synchronise": True}, [0, 10 / 11, 0, 1 / 11], "compute-bound"),
        ({"load_s": 0.04}, [0.75, 0.25, 0, 0], "input-bound"),
        ({"copy_s": 0.01}, [0, 0.5, 0.5, 0], "transfer-bound"),
        ({"host_s": 0.04}, [0, 0.25, 0, 0.75], "launch-bound"),
        (
            {"load_s": 0.004, "copy_s": 0.002, "host_s": 0.024, "synchronise": True},
            [0.1, 0.25, 0.05, 0.6],
            "launch-bound",
        ),
    ],
)
def test_each_cause_gets_its_share_and_its_verdict(
    loop, expected, verdict, machine, capsys, cli, tmp_path
):
    watched = machine.train(**loop)
    assert shares(watched) == pytest.approx(expected, abs=0.01)
    assert f"({verdict})" in capsys.readouterr().err
    assert machine.recorded_on == {1}
    assert [stop.is_set() for stop in machine.sampling] == [True]

    watched.save(tmp_path)
    assert json.loads(cli("report", tmp_path, "--format", "json")[0])["verdict"] == verdict
    text = " ".join(cli("report", tmp_path)[0].split())
    assert ("Look in the loop for .item()" in text) == (verdict == "launch-bound")
    assert "with no loader" not in text  # A watched loop never runs without one.


def test_a_model_that_moves_in_the_first_step_is_followed(machine):
    machine.tensor_bytes = [0, 0]
    assert shares(machine.train()) == pytest.approx([0, 1, 0, 0], abs=0.01)
    assert machine.recorded_on == {1}


def test_a_loop_with_nothing_on_a_gpu_is_timed_on_the_host(machine):
    machine.tensor_bytes = [0, 0]
    list(loadbench.watch(range(3), quiet=True))
    assert machine.recorded_on == set()


def test_with_no_figure_from_the_driver_the_loop_is_not_called_compute_bound(machine, capsys):
    machine.has_utilization = False
    assert "kernel_share" not in machine.train(host_s=0.04).figures()
    line = capsys.readouterr().err
    assert "Your loader keeps up." in line
    assert "-bound" not in line


@pytest.mark.parametrize(("readings", "share"), [([30, 40] * 5, 0.35), ([30] * 9, None)])
def test_the_driver_is_asked_about_the_models_gpu_until_it_fails(readings, share, monkeypatch):
    percents = {"GPU-uuid-1": iter(readings)}
    closed = threading.Event()

    def utilization(handle):
        for percent in handle:
            return SimpleNamespace(gpu=percent)
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlShutdown", closed.set)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", percents.get)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", utilization)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(uuid=f"uuid-{gpu}")
    )
    monkeypatch.setattr(activity, "SETTLE_S", 0)
    monkeypatch.setattr(activity, "SAMPLE_EVERY_S", 0)
    gpu = GpuActivity(1)
    gpu.start_sampling(threading.Event())
    assert closed.wait(60)
    assert gpu.kernel_share() == share


@pytest.mark.gpu
def test_a_real_gpu_that_waits_for_the_host_is_seen_to(tmp_path):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    weights = torch.ones(4096, 4096, device=device)
    watched = loadbench.watch([torch.zeros(8, 3, 64, 64)] * 1000, quiet=True)
    for images in watched:
        (images.to(device).sum() * weights[0]).sum().item()
        time.sleep(0.02)
        if "host_share" in watched.figures():
            break
    assert watched._timeline.activity.device == device.index
    assert watched._timeline.activity.copy_s() > 0
    assert watched.figures()["host_share"] > 0.5
    watched.save(tmp_path)
