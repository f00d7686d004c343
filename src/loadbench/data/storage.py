"""Put a dataset into the page cache or take it out, and probe the storage beneath it."""

import os
import random
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from loadbench.data.splits import ImageFiles, Split
from loadbench.remote.probe import probe as probe_server
from loadbench.remote.url import Location, Url
from loadbench.schema.machine import Storage
from loadbench.system.processes import read_bytes

# As many as a well-tuned loader keeps in flight.
PROBE_READERS = 8
PROBE_S = 0.5
PROBE_READS = 2048
SMALL_READ_BYTES = 128 << 10
LONG_READ_BYTES = 32 << 20
# The kernel must count at least this share of the bytes for them to have come from storage.
CONFIRMING_SHARE = 0.5

Read = tuple[str, int, int]
"""A path, an offset and a length. A length of 0 is the whole file."""


def evict(reads: Iterable[Read], *, flush: bool = True) -> None:
    """Drop these pages alone from the cache. Needs no privilege; does nothing off Linux."""
    if not hasattr(os, "posix_fadvise"):
        return
    for path, offset, length in reads:
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            if flush:  # Pages that are not yet written cannot be dropped.
                with suppress(OSError):
                    os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), offset, length, os.POSIX_FADV_DONTNEED)


def whole(data: Split) -> list[Read]:
    return [(path, 0, 0) for path in data.files()]


def warm(data: Split) -> None:
    with ThreadPoolExecutor(PROBE_READERS) as pool:
        list(pool.map(_read, whole(data)))


def file_system(path: Location) -> str:
    if isinstance(path, Url):
        return path.scheme
    path = path.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    # Of two mounts on one point, the later hides the earlier.
    return max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype if mounts else "unknown"


def probe(data: Split, seed: int) -> Storage:
    """Time small random reads against long sequential ones, after evicting just those bytes."""
    rng = random.Random(seed)
    if isinstance(data, ImageFiles):
        count = min(PROBE_READS, len(data))
        start = rng.randrange(len(data) - count + 1)
        scattered = [(data.path(i), 0, 0) for i in rng.sample(range(len(data)), count)]
        in_order = [(data.path(i), 0, 0) for i in range(start, start + count)]
    elif urls := [shard.path for shard in data.shards if isinstance(shard.path, Url)]:
        return probe_server(urls, seed)
    else:
        sizes = {path: os.path.getsize(path) for path in data.files()}
        blocks, in_order = (
            [(path, at, step) for path, size in sizes.items() for at in range(0, size, step)]
            for step in (SMALL_READ_BYTES, LONG_READ_BYTES)
        )
        scattered = rng.sample(blocks, min(PROBE_READS, len(blocks)))
        in_order = in_order[: 4 * PROBE_READERS]
    (random_rate, random_cold), (sequential_rate, sequential_cold) = map(
        _timed, (scattered, in_order)
    )
    return Storage(
        file_system=file_system(Path(in_order[0][0])),
        readers=PROBE_READERS,
        random_bytes_per_s=random_rate,
        sequential_bytes_per_s=sequential_rate,
        uncached=random_cold and sequential_cold,
    )


def _timed(reads: Sequence[Read]) -> tuple[float, bool]:
    # On a slow network drive even opening the files takes long, so that has a deadline too.
    deadline, evicted = time.perf_counter() + 2 * PROBE_S, []
    for read in reads:
        evict([read], flush=False)
        evicted.append(read)
        if time.perf_counter() > deadline:
            break
    before, started = read_bytes([psutil.Process()]) or 0, time.perf_counter()

    def in_time(read: Read) -> int:
        return _read(read) if time.perf_counter() < started + PROBE_S else 0

    with ThreadPoolExecutor(PROBE_READERS) as pool:
        total = sum(pool.map(in_time, evicted))
    seconds, fetched = time.perf_counter() - started, (read_bytes([psutil.Process()]) or 0) - before
    return total / seconds, fetched > CONFIRMING_SHARE * total


def _read(read: Read) -> int:
    path, offset, length = read
    done = 0
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        file.seek(offset)
        while chunk := file.read(min(length - done, 1 << 20) if length else 1 << 20):
            done += len(chunk)
    return done
