"""Name the cause of a failed trial, and its remedy."""

import re
import signal

from loadbench.measure.supervise import Outcome
from loadbench.schema.record import Failure, Status
from loadbench.util.formatting import duration, size

SHARED_MEMORY_REMEDY = (
    "Enlarge /dev/shm (docker run --shm-size=8g; in Kubernetes, mount an emptyDir with "
    "medium: Memory there), or use fewer workers or --normalize device."
)
_HOST_MEMORY_REMEDY = (
    "Use fewer workers, a smaller batch or --normalize device, or allow more memory."
)
_LOG_REMEDY = "Its log is in results.json, which `run` writes when given --out."
# Known from the stack of a trial that is stopped: `time_window` takes batches in `counted`.
STUCK_LOADER = "its loader gave no batch"

# The first pattern that matches the error decides.
_KNOWN: tuple[tuple[str, Status, str, str], ...] = (
    (
        r"(CUDA|MPS backend|HIP).*out of memory|CUDNN_STATUS_ALLOC_FAILED|cudaErrorMemoryAlloc"
        r"|allocate \d+ bytes on device|CUDA allocation failed",
        "gpu-memory",
        "the GPU ran out of memory",
        "Use a smaller --batch-size, or --amp fp16.",
    ),
    (
        r"Bus error|shared memory|/torch_\d+_.*No space left",
        "shared-memory",
        "/dev/shm ran out of space",
        SHARED_MEMORY_REMEDY,
    ),
    (
        r"Connection (closed|reset) by peer|gloo/transport|DistStoreError"
        r"|ncclRemoteError|Watchdog caught",
        "lost-peer",
        "the connection to another rank was lost",
        "Check the network between the nodes, and GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME.",
    ),
    (
        r"Too many open files|received 0 items of ancdata",
        "open-files",
        "the open-file limit was reached",
        "Raise it with `ulimit -n 65536`, or use fewer workers.",
    ),
    (
        r"MemoryError|can(no|')t allocate (memory|\d+ bytes)|bad_alloc",
        "host-memory",
        "the host ran out of memory",
        _HOST_MEMORY_REMEDY,
    ),
    (
        r"Target -?\d+ is out of bounds|t >= 0 && t < n_classes",
        "error",
        "a label is beyond the model's outputs",
        "Give a --model with an output for each class, and labels that count from 0.",
    ),
)


def diagnose(outcome: Outcome, timeout_s: float) -> tuple[Status, Failure]:
    def failure(status: Status, cause: str, remedy: str) -> tuple[Status, Failure]:
        return status, Failure(cause=cause, remedy=remedy, log=outcome.log + outcome.library_logs)

    code, error = outcome.exit_code, outcome.error or ""
    ending = _ending(code) if code else ""
    # An error in a worker's feeder thread is only logged, and the loader then waits for ever.
    evidence = f"{error} {ending}" + ("" if error.startswith("LoadbenchError") else outcome.log)
    for pattern, status, cause, remedy in _KNOWN:
        if re.search(pattern, evidence, re.IGNORECASE):
            return failure(status, cause, remedy)
    killed = "Killed" in f"{error} {ending}"
    if killed and outcome.oom_killed:
        return failure("host-memory", "the kernel ended it for lack of memory", _HOST_MEMORY_REMEDY)
    if code is None:
        remedy = "Check that the storage responds; for a slow model or disk, raise --timeout."
        return failure(
            "timeout",
            f"{STUCK_LOADER if ' in counted' in outcome.log else 'it made no progress'} for "
            f"{duration(timeout_s)}",
            remedy,
        )
    remedy = f"Try --workers 0 or another backend. {_LOG_REMEDY}"
    if killed:
        remedy = f"The usual cause is lack of memory. {_HOST_MEMORY_REMEDY}"
    if lost := re.search(r"DataLoader worker \(pid.*?\) (.*?)(\.|$)", error, re.MULTILINE):
        return failure("lost-worker", f"a worker {lost[1].strip()}", remedy)
    if code:
        return failure("crashed", f"its process ended with {ending}", remedy)
    return failure("error", last_line(error), _LOG_REMEDY)


def last_line(error: str) -> str:
    """DataLoader wraps a worker's error in that worker's whole traceback."""
    lines = error.strip().splitlines()
    line = lines[-1] if "Original Traceback" in error else lines[0]
    return re.sub(r"^[\w.]*(Loadbench|Usage|Refused)Error: ", "", line).rstrip(".")


def too_little_shared_memory(needed_bytes: int, free_bytes: int) -> Failure:
    cause = f"its batches need {size(needed_bytes)} of /dev/shm, and {size(free_bytes)} is free"
    return Failure(cause=cause, remedy=SHARED_MEMORY_REMEDY)


def _ending(code: int) -> str:
    if code > 0:
        return f"exit status {code}"
    return f"signal {-code} ({signal.strsignal(-code)})"
