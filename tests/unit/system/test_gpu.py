"""Reading NVML, with a stand-in for the driver."""

from types import SimpleNamespace

import pynvml
import pytest
import torch

from loadbench.schema.machine import GpuPlacement
from loadbench.system import gpu


def test_each_gpu_is_placed_by_its_pci_address(tmp_path, monkeypatch):
    driver = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": lambda number: number,
        "nvmlDeviceGetName": lambda number: f"GPU {number}",
        "nvmlDeviceGetPciInfo": lambda number: SimpleNamespace(domain=0, bus=10 + number, device=0),
    }
    for name, function in driver.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.setattr(gpu, "allowed_cpus", lambda: [0, 1, 32, 33, 34])
    for address, node in {"0000:0a:00.0": 1, "0000:0b:00.0": -1}.items():
        device = tmp_path / "bus/pci/devices" / address
        device.mkdir(parents=True)
        (device / "numa_node").write_text(f"{node}\n")
        (device / "local_cpus").write_text("0000ffff,00000000\n")
    assert list(gpu.gpu_placement(tmp_path)) == [
        GpuPlacement(name="GPU 0", numa_node=1, local_cpus=3),
        GpuPlacement(name="GPU 1"),
        GpuPlacement(name="GPU 2"),
    ]


@pytest.mark.parametrize(
    ("convolutions", "matmul", "allowed"),
    [("ieee", "tf32", (False, True)), ("tf32", "ieee", (True, False))],
)
def test_tf32_can_be_read_after_fp32_precision_was_set(convolutions, matmul, allowed):
    backends = torch.backends
    before = (backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision)
    backends.cudnn.conv.fp32_precision = convolutions
    backends.cuda.matmul.fp32_precision = matmul
    try:
        assert gpu.tf32_allowed() == allowed
    finally:
        backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision = before


def unsupported(handle):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.fixture
def driver(monkeypatch):
    """Stand in for NVML, under torch's real code for finding a GPU in it."""
    state = SimpleNamespace(asked_for=[], started_cuda=[])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    monkeypatch.setattr(torch.cuda, "_HAS_PYNVML", True)
    monkeypatch.setattr(torch.cuda, "pynvml", pynvml, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: state.started_cuda.append(True))
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)

    def handle_of(index):
        state.asked_for.append(index)
        return index

    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", handle_of)
    return state


@pytest.mark.parametrize(("device", "found"), [("cuda", [5]), ("cuda:1", [3]), ("cpu", [])])
def test_the_gpu_is_found_before_sampling_starts_and_without_starting_cuda(driver, device, found):
    gpu.GpuSampler(device)
    assert driver.asked_for == found
    assert not driver.started_cuda


@pytest.mark.parametrize(
    ("missing", "expected"),
    [
        ("nvmlDeviceGetName", gpu.GpuUse(0.35, 0.9, 900)),
        ("nvmlDeviceGetJpgUtilization", gpu.GpuUse(0.35, None, 900)),
        ("nvmlDeviceGetUtilizationRates", gpu.GpuUse(None, 0.9, 900)),
    ],
)
def test_stale_readings_are_dropped_and_a_missing_figure_costs_no_other(
    driver, monkeypatch, missing, expected
):
    busy = iter([100, 100, 30, 40])
    memory = iter([900, 500, 500, 500])
    readers = {
        "nvmlDeviceGetUtilizationRates": lambda handle: SimpleNamespace(gpu=next(busy)),
        "nvmlDeviceGetJpgUtilization": lambda handle: [90, 200_000],
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(used=next(memory)),
        missing: unsupported,
    }
    for name, function in readers.items():
        monkeypatch.setattr(pynvml, name, function)
    sampler = gpu.GpuSampler("cuda")
    stops = iter([False] * 4 + [True])
    sampler._stopping = SimpleNamespace(wait=lambda seconds: next(stops), set=lambda: None)
    sampler.start()
    sampler.close()
    assert sampler.use() == expected
