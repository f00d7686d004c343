"""Findings about the machine and the data, each with its fix. `doctor` and reports share them."""

from collections.abc import Iterator

from loadbench.measure.faults import SHARED_MEMORY_REMEDY
from loadbench.schema.data import DataInfo
from loadbench.schema.machine import Finding, Machine
from loadbench.util.formatting import count, figure, size
from loadbench.util.redact import is_url

# Fewer cores than this cannot feed a modern GPU through the stock pipeline.
CORES_PER_GPU = 8
# DataLoader holds a descriptor for each tensor in flight, and workers open files besides.
FILES_PER_WORKER, MIN_OPEN_FILES = 32, 256
# A median above this many times the output's pixels means that most decoding is thrown away.
OVERSIZE = 16
_REMOTE = ("nfs", "fuse", "cifs", "smb", "lustre", "ceph", "gpfs", "beegfs", "9p", "virtiofs")


def _finding(topic: str, text: str, fix: str = "", when: object = False) -> Finding:
    return Finding(topic=topic, text=text, fix=fix if when else "")


def machine_findings(machine: Machine, workers: int, shared_bytes: int) -> Iterator[Finding]:
    """`workers` and `shared_bytes` are what the stock or current loader would use."""
    quota = machine.cpu_quota
    limited = quota is not None and quota < machine.cpus
    text = f"{machine.cores:g} usable, of {machine.cpus} in the affinity mask"
    fix = (
        f"torch counts {machine.cpus}. Keep workers and OMP_NUM_THREADS within the quota, "
        "or raise it."
    )
    yield _finding(
        "cores",
        text + (f", under a quota of {quota:g}" if quota else ", with no quota"),
        fix,
        limited,
    )
    yield _finding(
        "memory",
        size(machine.memory_bytes) + (", the container's limit" if machine.memory_limited else ""),
    )
    if (shared := machine.shared_memory_bytes) is not None:
        text = (
            f"{size(shared)}; {count(workers, 'worker')} of the stock loader would hold "
            f"{size(shared_bytes)}"
        )
        yield _finding("/dev/shm", text, SHARED_MEMORY_REMEDY, shared_bytes > shared)
    if files := machine.open_files:
        needed = max(MIN_OPEN_FILES, FILES_PER_WORKER * workers)
        yield _finding(
            "open files", f"the limit is {files:,}", "Raise it: ulimit -n 65536.", files < needed
        )
    threads = {
        name: value for name, value in machine.environment.items() if name.endswith("_THREADS")
    }
    excess = [
        name
        for name, value in threads.items()
        if value.isdecimal() and int(value) > max(machine.cores, 1)
    ]
    text = (
        ", ".join(f"{name}={value}" for name, value in threads.items()) or "no thread count is set"
    )
    yield _finding(
        "threads", text, f"{' and '.join(excess)} exceeds the usable cores. Lower it.", excess
    )
    versions = machine.versions
    library = (
        f"libjpeg-turbo {versions['libjpeg-turbo']}"
        if "libjpeg-turbo" in versions
        else "plain libjpeg"
    )
    build = "Pillow-SIMD" if ".post" in versions.get("pillow", "") else "Pillow"
    fix = "Install Pillow from its wheels, whose libjpeg-turbo decodes about twice as fast."
    yield _finding(
        "JPEG",
        f"{build} {versions.get('pillow')} with {library}",
        fix,
        "libjpeg-turbo" not in versions,
    )
    yield from _gpu_findings(machine)


def _gpu_findings(machine: Machine) -> Iterator[Finding]:
    gpu, placed = machine.gpu, machine.gpu_placement
    if not gpu:
        text = (
            f"the driver lists {len(placed)}, and torch finds none"
            if placed
            else "none; sweeps emulate one"
        )
        yield _finding(
            "GPU",
            text,
            "Install a CUDA build of torch that suits the driver, and check CUDA_VISIBLE_DEVICES.",
            placed,
        )
        return
    each = machine.cores / gpu.count
    text = (
        f"{gpu.count} × {gpu.name}, {size(gpu.memory_bytes)} each, {figure(each, 2)} cores for each"
    )
    yield _finding(
        "GPU",
        text,
        "Ask for more cores, or use a cheaper loader such as turbo.",
        each < CORES_PER_GPU,
    )
    for number, place in enumerate(placed):
        if place.numa_node is not None:
            text = (
                f"GPU {number} is on node {place.numa_node}, "
                f"with {place.local_cpus} of the usable CPUs"
            )
            fix = f"Run its process on that node: numactl --cpunodebind={place.numa_node}."
            yield _finding("NUMA", text, fix, not place.local_cpus)


def data_findings(data: DataInfo, machine: Machine, image_size: int) -> Iterator[Finding]:
    kind = data.file_system
    fix = "Small reads are slow there. Use `loadbench shard`, or copy the data to a local disk."
    if kind == "overlay":
        fix = "The container's own layer is slow to read. Mount the data as a volume."
    scattered = "folder" in data.sources and kind.startswith(_REMOTE)
    yield _finding("file system", kind, fix, data.paths and (scattered or kind == "overlay"))
    text = (
        f"{count(data.samples, 'image')}, {size(data.size_bytes)}: "
        f"{data.size_bytes / machine.memory_bytes:.0%} of the memory"
    )
    fix = (
        "Every epoch will read from storage. Sweep with --cache cold, or shrink it: "
        "loadbench shard --short-side 320."
    )
    yield _finding(
        "data size", text, fix, data.size_bytes > machine.memory_bytes and not is_url(data.location)
    )
    if data.median_pixels and data.max_pixels:
        text = (
            f"median {figure(data.median_pixels / 1e6, 2)} megapixels, "
            f"largest {figure(data.max_pixels / 1e6, 2)}; mean {size(data.bytes_per_image)}"
        )
        fix = (
            "Most of the decoding is thrown away. Resize once: "
            f"loadbench shard --short-side {image_size * 10 // 7}."
        )
        yield _finding("image sizes", text, fix, data.median_pixels > OVERSIZE * image_size**2)
    for path, cause in data.odd_examples.items():
        text = f"{data.left_out[cause]:,} of those checked: {cause}, such as {path}"
        yield _finding(
            "odd files",
            text,
            "`loadbench shard` converts or skips such files, and lists them all.",
            True,
        )
