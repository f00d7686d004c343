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
