"""Where loadbench keeps what it can make again."""

import hashlib
import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_dir() -> Path:
    """Return `$LOADBENCH_CACHE`, or the platform's cache folder. It may not exist yet."""
    if folder := os.environ.get("LOADBENCH_CACHE"):
        return Path(folder).expanduser().absolute()
    return user_cache_path("loadbench")


def cache_key(*parts: object) -> str:
    """Name a cache entry after all that its content depends on."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]
