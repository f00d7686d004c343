"""Check written shards against their manifest, and the manifest against itself."""

import hashlib
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from loadbench.data.manifest import MANIFEST_FILE, WORK_FOLDER, read_manifest
from loadbench.schema.manifest import Manifest
from loadbench.util.errors import LoadbenchError, UsageError

_CHUNK_BYTES = 1 << 22
_BLANK = "0" * 64


def sealed(manifest: Manifest) -> str:
    """The manifest's text. Its `sha256` is that of the same text with zeros in that place."""
    text = json.dumps({"sha256": _BLANK, **manifest.model_dump()}, indent=1) + "\n"
    return text.replace(_BLANK, hashlib.sha256(text.encode()).hexdigest(), 1)


def open_output(out: Path) -> Manifest:
    if not (out / MANIFEST_FILE).is_file():
        if (out / WORK_FOLDER).is_dir():
            raise LoadbenchError(f"{out} is unfinished. Run the same conversion again to end it.")
        raise UsageError(f"{out} has no {MANIFEST_FILE}. Give a folder that `shard` wrote.")
    return read_manifest(out)


def faults(out: Path, progress: Callable[[int, int], None]) -> dict[str, str]:
    """What is wrong with each file that differs from what was written."""
    manifest = open_output(out)

    def check(name: str) -> str | None:
        expected, digest = manifest.files[name], xxhash.xxh128()
        try:
            with (out / name).open("rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    digest.update(chunk)
                    progress(0, len(chunk))
                if (size := file.tell()) != expected.size_bytes:
                    return f"has {size:,} bytes, not {expected.size_bytes:,}"
        except FileNotFoundError:
            return "is missing"
        finally:
            progress(1, 0)
        return None if digest.hexdigest() == expected.xxh128 else "has changed"

    text = (out / MANIFEST_FILE).read_bytes()
    seal = str(json.loads(text).get("sha256"))
    if hashlib.sha256(text.replace(seal.encode(), _BLANK.encode(), 1)).hexdigest() != seal:
        return {MANIFEST_FILE: "has changed"}
    with ThreadPoolExecutor(4) as pool:
        found = zip(manifest.files, pool.map(check, manifest.files), strict=True)
        return {name: fault for name, fault in found if fault}
