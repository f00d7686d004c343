"""Where a run took place."""

from pydantic import PositiveFloat

from loadbench.schema.base import Frozen


class Gpu(Frozen):
    name: str
    count: int
    memory_bytes: int
    cuda: str
    cudnn: str
    tf32_convolutions: bool
    tf32_matmul: bool


class GpuPlacement(Frozen):
    name: str
    numa_node: int | None = None
    local_cpus: int | None = None
    """How many of the CPUs in the process's affinity are on that node."""


class Finding(Frozen):
    topic: str
    text: str
    fix: str = ""
    """Empty where all is well."""


class Machine(Frozen):
    hostname: str = ""
    system: str = ""
    cpu: str = ""
    cpus: int
    """In the process's affinity."""
    cpu_quota: float | None = None
    cores: PositiveFloat
    """Usable: the smaller of the two, shared among local ranks."""
    memory_bytes: int
    """The smaller of the host's memory and the container's limit."""
    memory_limited: bool = False
    shared_memory_bytes: int | None = None
    open_files: int | None = None
    gpu: Gpu | None = None
    gpu_placement: tuple[GpuPlacement, ...] = ()
    """Every GPU that the driver lists."""
    versions: dict[str, str] = {}
    environment: dict[str, str] = {}
    """The variables that set thread counts and visible devices."""


class Storage(Frozen):
    """The source's own storage, probed in place."""

    file_system: str
    readers: int
    random_bytes_per_s: float
    """Image-sized reads in random order."""
    sequential_bytes_per_s: float
    """Long runs through shards, or a folder's files in their listed order."""
    uncached: bool
    """Whether the kernel confirmed that the bytes came from storage, and not from RAM."""
    latency_s: float | None = None
    """At a URL, the time of a one-byte read on an open connection."""
