"""Remember the scans of large folders, for as long as none of their folders changes."""

import hashlib
import os
import pickle
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from loadbench import __version__
from loadbench.data.scan import Scan, scan_split
from loadbench.util.cache import cache_dir
from loadbench.util.files import replacing

# Fewer files than this are listed again in less time than a user notices.
MIN_FILES = 20_000
# A folder that changed this recently could change again within the same tick of its timestamp.
SETTLED_NS = 2 * 10**9


def cached_scan(root: Path, classes: Sequence[str]) -> Scan:
    key = hashlib.sha256(ascii((__version__, str(root), tuple(classes))).encode()).hexdigest()
    entry = cache_dir() / "scans" / key[:32]
    with suppress(Exception):  # A missing or damaged entry is made again.
        scan: Scan = pickle.loads(entry.read_bytes())
        times = scan.folder_times_ns.items()
        if all(os.stat(root / folder).st_mtime_ns == then for folder, then in times):
            return scan
    started_ns = time.time_ns()
    scan = scan_split(root, classes)
    settled = max(scan.folder_times_ns.values()) < started_ns - SETTLED_NS
    if len(scan.files) >= MIN_FILES and settled:
        with suppress(OSError):
            entry.parent.mkdir(parents=True, exist_ok=True)
            with replacing(entry, durable=False) as file:
                pickle.dump(scan, file)
    return scan
