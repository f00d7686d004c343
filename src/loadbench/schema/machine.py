"""The machine and the storage on which a run took place."""

from pydantic import PositiveFloat

from loadbench.schema.base import Frozen


class Gpu(Frozen):
    """The GPU that trials train on, and the CUDA settings that affect its speed."""

    name: str
    count: int
    memory_bytes: int
    cuda: str
    cudnn: str
    tf32_convolutions: bool
    tf32_matmul: bool


class GpuPlacement(Frozen):
    """Which NUMA node a GPU is attached to. Copies from another node's memory are slower."""

    name: str
    numa_node: int | None = None
    local_cpus: int | None = None
    """How many of the CPUs in the process's affinity are on that node."""


class Finding(Frozen):
    """The outcome of one check of the machine or the data."""

    topic: str
    text: str
    fix: str = ""
    """Empty where all is well."""


class Machine(Frozen):
    """The hardware, limits and software that the trials had."""

    hostname: str = ""
    system: str = ""
    cpu: str = ""
    cpus: int
    """How many CPUs the process's affinity lets it run on."""
    physical_cores: int | None = None
    """How many cores those CPUs belong to. Fewer where they are hyperthreads; None if unknown."""
    cpu_quota: float | None = None
    """The container's limit on CPU time, in cores."""
    cores: PositiveFloat
    """What one rank can use: the smaller of the two, divided among the node's ranks."""
    memory_bytes: int
    """The smaller of the host's memory and the container's limit."""
    memory_limited: bool = False
    """Whether that is the container's limit."""
    shared_memory_bytes: int | None = None
    open_files: int | None = None
    gpu: Gpu | None = None
    gpu_placement: tuple[GpuPlacement, ...] = ()
    """Every GPU that the driver lists."""
    versions: dict[str, str] = {}
    environment: dict[str, str] = {}
    """The variables that set thread counts and visible devices."""


class Storage(Frozen):
    """How fast the storage that holds the user's data can be read."""

    file_system: str
    readers: int
    """How many reads the probe kept in flight."""
    random_bytes_per_s: float
    """Image-sized reads in random order."""
    sequential_bytes_per_s: float
    """Long runs through shards, or a folder's files in their listed order."""
    uncached: bool
    """Whether the kernel confirmed that the bytes came from storage, and not from RAM."""
    latency_s: float | None = None
    """At a URL, the time of a one-byte read on an open connection."""
