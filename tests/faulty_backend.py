"""A third party's backend that fails on request."""

import ctypes
import os
import signal
import time
from pathlib import Path

from loadbench.backend import Backend, Knob, Stream

FAULTS = (
    "none",
    "hang",
    "segfault",
    "kill",
    "memory",
    "gpu",
    "worker",
    "bus",
    "error",
    "huge",
    "slow",
)


def install(folder):
    """Register it as a wheel would. Returns the PYTHONPATH that finds it."""
    info = folder / "faulty-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[loadbench.backends]\nfaulty = faulty_backend:Faulty\nbroken = faulty_backend:Broken\n"
    )
    return os.pathsep.join([str(folder), str(Path(__file__).parent)])


class Faulty(Backend):
    formats = ("folder",)
    knobs = {"fault": Knob(help="How to fail", default="none", choices=FAULTS)}

    def shared_memory_bytes(self, request):
        return 10**15 if request.options["fault"] == "huge" else 0

    def open(self, request):
        return FaultyStream(request)


class Broken(Faulty):
    def preload(self):
        raise ImportError("libfaulty.so: cannot open shared object file")


class Dies:
    def __init__(self, number):
        self.number = number

    def __len__(self):
        return 100

    def __getitem__(self, index):
        os.kill(os.getpid(), self.number)


class FaultyStream(Stream):
    def batches(self, epoch):
        import torch

        fault = self.request.options["fault"]
        if os.environ.get("FAULTY_RANK", str(self.request.rank)) != str(self.request.rank):
            fault = "none"
        if fault == "hang":
            Path(f"/dev/shm/torch_{os.getpid()}_1_1").touch()
            if os.fork() == 0:  # A helper that has left the process group.
                os.setsid()
            if marker := os.environ.get("FAULTY_MARKER"):
                Path(marker, str(os.getpid())).touch()
            time.sleep(600)
        elif fault == "segfault":
            ctypes.string_at(0)
        elif fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "memory":
            torch.empty(2**60, dtype=torch.uint8)
        elif fault == "gpu":
            raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
        elif fault in ("worker", "bus"):
            dataset = Dies(signal.SIGKILL if fault == "worker" else signal.SIGBUS)
            list(torch.utils.data.DataLoader(dataset, num_workers=1))
        elif fault == "error":
            raise ValueError("no such sample")
        while True:
            time.sleep(0.3 if fault == "slow" else 0.002)
            yield None, None

    def close(self):
        pass
