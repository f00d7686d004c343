"""What torch and NVML say of the accelerator."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from loadbench.schema.machine import Gpu, GpuPlacement
from loadbench.system.cpu import allowed_cpus

# NVML's own utilisation figure changes no faster than about six times a second.
SAMPLE_EVERY_S = 0.15


@dataclass(frozen=True)
class Devices:
    amp_types: dict[str, tuple[str, ...]]
    """For each device that is present, the AMP types that it has hardware for."""
    gpu: Gpu | None = None


def gpu_placement(sysfs: Path = Path("/sys")) -> Iterator[GpuPlacement]:
    """Each GPU's NUMA node. This needs no torch, and starts no CUDA context."""
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            for number in range(pynvml.nvmlDeviceGetCount()):
                handle = pynvml.nvmlDeviceGetHandleByIndex(number)
                pci = pynvml.nvmlDeviceGetPciInfo(handle)
                folder = (
                    sysfs / f"bus/pci/devices/{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
                )
                yield GpuPlacement(name=pynvml.nvmlDeviceGetName(handle), **_numa(folder))
        finally:
            pynvml.nvmlShutdown()


def _numa(device: Path) -> dict[str, int]:
    try:
        node = int((device / "numa_node").read_text())
        mask = int((device / "local_cpus").read_text().replace(",", ""), 16)
    except (OSError, ValueError):
        return {}
    local = sum(mask >> cpu & 1 for cpu in allowed_cpus())
    return {"numa_node": node, "local_cpus": local} if node >= 0 else {}


def find_devices() -> Devices:
    """Loads torch and starts CUDA, so it belongs in a process of its own."""
    import torch

    # Without these instructions the CPU imitates the type, and trains many times slower.
    native = {
        "bf16": ("_is_avx512_bf16_supported", "_is_amx_tile_supported"),
        "fp16": ("_is_amx_fp16_supported",),
    }
    present = {
        "cpu": tuple(
            amp
            for amp, checks in native.items()
            if any(getattr(torch.cpu, c, bool)() for c in checks)
        )
    }
    if torch.backends.mps.is_available():
        present["mps"] = (
            ("fp16",) if torch.__version__ >= "2.8" else ()
        )  # Before it, no GradScaler.
    if not torch.cuda.is_available():
        return Devices(present)
    present["cuda"] = (
        ("fp16", "bf16") if torch.cuda.is_bf16_supported(including_emulation=False) else ("fp16",)
    )
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    has_tf32 = properties.major >= 8
    gpu = Gpu(
        name=properties.name,
        count=torch.cuda.device_count(),
        memory_bytes=properties.total_memory,
        cuda=str(torch.version.cuda),
        cudnn=str(torch.backends.cudnn.version()),
        tf32_convolutions=has_tf32 and torch.backends.cudnn.allow_tf32,
        tf32_matmul=has_tf32 and torch.backends.cuda.matmul.allow_tf32,
    )
    return Devices(present, gpu)


@contextmanager
def watching_gpu(device: str, figures: dict[str, float]) -> Iterator[None]:
    """Put NVML's mean utilisation and peak memory into `figures`, if NVML gives them."""
    if not device.startswith("cuda"):
        yield
        return
    import torch

    samples: list[tuple[int, int]] = []
    stop = threading.Event()

    def sample() -> None:
        # torch maps its own device numbers to NVML's. A MIG slice has no utilisation figure.
        with suppress(Exception):
            import pynvml

            handle = torch.cuda._get_pynvml_handler(device)
            while not stop.wait(SAMPLE_EVERY_S):
                busy = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
                samples.append((busy, pynvml.nvmlDeviceGetMemoryInfo(handle).used))

    thread = threading.Thread(target=sample, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    if samples:
        figures["gpu_utilization"] = fmean(busy for busy, _ in samples) / 100
        figures["gpu_memory_bytes"] = max(used for _, used in samples)
