"""What torch and NVML say of the accelerator."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from loadbench.schema.machine import Gpu, GpuPlacement
from loadbench.system.cpu import allowed_cpus

# NVML's own utilisation figure changes no faster than about six times a second.
SAMPLE_EVERY_S = 0.15
# TF32 came with Ampere, whose compute capability is 8.
_TF32_CAPABILITY = 8
# The functions of `torch.cpu` that look for each AMP type's instructions. Without those, the CPU
# imitates the type, and trains many times slower. Older versions of torch lack some functions.
_CPU_AMP_CHECKS = {
    "bf16": ("_is_avx512_bf16_supported", "_is_amx_tile_supported"),
    "fp16": ("_is_amx_fp16_supported",),
}


@dataclass(frozen=True)
class Devices:
    """The devices that torch can train on here."""

    amp_types: dict[str, tuple[str, ...]]
    """For each device that is present, the AMP types that it has hardware for."""
    gpu: Gpu | None = None


def find_devices() -> Devices:
    """Ask torch for its devices. This starts CUDA, so it belongs in a process of its own."""
    import torch

    amp_types = {"cpu": _cpu_amp_types()}
    if torch.backends.mps.is_available():
        # fp16 needs a GradScaler, which Apple's GPUs have from torch 2.8 on.
        amp_types["mps"] = ("fp16",) if torch.__version__ >= "2.8" else ()
    if not torch.cuda.is_available():
        return Devices(amp_types)
    amp_types["cuda"] = ("fp16",)
    if torch.cuda.is_bf16_supported(including_emulation=False):
        amp_types["cuda"] = ("fp16", "bf16")
    return Devices(amp_types, _describe_gpu())


def _cpu_amp_types() -> tuple[str, ...]:
    import torch

    supported = []
    for amp, names in _CPU_AMP_CHECKS.items():
        checks = [getattr(torch.cpu, name) for name in names if hasattr(torch.cpu, name)]
        if any(check() for check in checks):
            supported.append(amp)
    return tuple(supported)


def _describe_gpu() -> Gpu:
    import torch

    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    has_tf32 = properties.major >= _TF32_CAPABILITY
    tf32_convolutions, tf32_matmul = tf32_allowed()
    return Gpu(
        name=properties.name,
        count=torch.cuda.device_count(),
        memory_bytes=properties.total_memory,
        cuda=str(torch.version.cuda),
        cudnn=str(torch.backends.cudnn.version()),
        tf32_convolutions=has_tf32 and tf32_convolutions,
        tf32_matmul=has_tf32 and tf32_matmul,
    )


def tf32_allowed() -> tuple[bool, bool]:
    """Tell whether this process allows TF32 in convolutions, and in matrix products."""
    import torch

    cudnn = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    # From torch 2.9, reading `allow_tf32` raises once `fp32_precision` has been set. The newer
    # name can always be read, and reflects both.
    if hasattr(cudnn, "conv"):
        return cudnn.conv.fp32_precision == "tf32", matmul.fp32_precision == "tf32"
    return cudnn.allow_tf32, matmul.allow_tf32


def gpu_placement(sysfs: Path = Path("/sys")) -> Iterator[GpuPlacement]:
    """Find each GPU's NUMA node. This needs no torch, and starts no CUDA context."""
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            for number in range(pynvml.nvmlDeviceGetCount()):
                handle = pynvml.nvmlDeviceGetHandleByIndex(number)
                pci = pynvml.nvmlDeviceGetPciInfo(handle)
                address = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
                numa = _numa(sysfs / "bus/pci/devices" / address)
                yield GpuPlacement(name=pynvml.nvmlDeviceGetName(handle), **numa)
        finally:
            pynvml.nvmlShutdown()


def _numa(device: Path) -> dict[str, int]:
    """Read a PCI device's NUMA node, and count the allowed CPUs on it. Empty if it has none."""
    try:
        node = int((device / "numa_node").read_text())
        cpu_mask = int((device / "local_cpus").read_text().replace(",", ""), 16)
    except (OSError, ValueError):
        return {}
    if node < 0:
        return {}
    local_cpus = [cpu for cpu in allowed_cpus() if cpu_mask & (1 << cpu)]
    return {"numa_node": node, "local_cpus": len(local_cpus)}


class _Sample(NamedTuple):
    busy_percent: int
    memory_bytes: int


@contextmanager
def watching_gpu(device: str, figures: dict[str, float]) -> Iterator[None]:
    """Put the block's mean GPU utilisation and peak memory into `figures`, if NVML gives them."""
    if not device.startswith("cuda"):
        yield
        return
    samples: list[_Sample] = []
    stop = threading.Event()
    thread = threading.Thread(target=_sample_gpu, args=(device, stop, samples), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    if samples:
        figures["gpu_utilization"] = fmean(sample.busy_percent for sample in samples) / 100
        figures["gpu_memory_bytes"] = max(sample.memory_bytes for sample in samples)


def _sample_gpu(device: str, stop: threading.Event, samples: list[_Sample]) -> None:
    # The figures are optional, and not always there: a MIG slice has no utilisation.
    with suppress(Exception):
        import pynvml
        import torch

        # torch maps its own device numbers to NVML's.
        handle = torch.cuda._get_pynvml_handler(device)
        while not stop.wait(SAMPLE_EVERY_S):
            busy_percent = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
            memory_bytes = pynvml.nvmlDeviceGetMemoryInfo(handle).used
            samples.append(_Sample(busy_percent, memory_bytes))
