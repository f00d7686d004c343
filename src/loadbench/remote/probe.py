"""Measure a server's latency and bandwidth, on the shards themselves."""

import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from loadbench.remote.url import Url
from loadbench.schema.machine import Storage

PINGS = 9
# Enough connections to fill a link that one cannot.
READERS = 32
# From one image up to a long run. A slow link stops at the first size that takes long enough.
READ_BYTES = (128 << 10, 512 << 10, 2 << 20, 8 << 20)
LONG_ENOUGH_S = 1.0


def probe(shards: Sequence[Url], seed: int) -> Storage:
    rng = random.Random(seed)

    def timed(size: int, reads: int) -> tuple[int, float]:
        chosen = rng.choices(shards, k=reads)
        offsets = [rng.randint(0, max(shard.stat().st_size - size, 0)) for shard in chosen]
        started = time.perf_counter()
        total = sum(pool.map(lambda shard, at: len(shard.read(at, size)), chosen, offsets))
        return total, time.perf_counter() - started

    rates = []
    with ThreadPoolExecutor(READERS) as pool:
        timed(1, READERS)  # Opens the connections.
        latency_s = median(timed(1, 1)[1] for _ in range(PINGS))
        for size in READ_BYTES:
            total, seconds = timed(size, READERS)
            # Nothing flows until the server answers. The floor keeps noise from inflating the rate.
            rates.append(total / max(seconds - latency_s, seconds / 2))
            if seconds - latency_s > LONG_ENOUGH_S:
                break
    return Storage(
        file_system=shards[0].scheme,
        readers=READERS,
        random_bytes_per_s=rates[0],
        sequential_bytes_per_s=rates[-1],
        uncached=True,
        latency_s=latency_s,
    )
