"""Claim an output folder: a new one, or an unfinished one from the same conversion."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from loadbench.data.manifest import MANIFEST_FILE, WORK_FOLDER, read_manifest
from loadbench.data.splits import ImageFiles
from loadbench.schema.manifest import Manifest, ShardSettings
from loadbench.util.errors import LoadbenchError, UsageError
from loadbench.util.files import locked, write_text

_CLAIM_FILE = "claim.json"
_REJECTED_FILE = "rejected"
_FLAGS = {"formats": "--format", "full_check": "--check", "name": "the source folder's name"}


class BadSource(LoadbenchError):
    """The source must be mended, so the next run starts afresh instead of resuming."""


def refuse_inside_source(out: Path, splits: Iterable[ImageFiles]) -> None:
    """Shards inside a split would be taken for a class, or for a class's files."""
    for files in splits:
        homes = [files.root, *(files.root / name for name in files.classes)]
        if any(out.resolve().is_relative_to(home.resolve()) for home in homes):
            raise UsageError(
                f"{out} is inside the source's class folders in {files.root}. "
                "Choose an output folder outside them."
            )


@contextmanager
def claim(out: Path, settings: ShardSettings, fingerprint: str) -> Iterator[Manifest | None]:
    """Hold `out` for this run. Yields the manifest if the same conversion is already whole."""
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file. Choose a new or empty folder for the shards.")
    out.mkdir(parents=True, exist_ok=True)
    work = out / WORK_FOLDER
    with ExitStack() as stack:
        stack.enter_context(locked(out, wait=False))
        if (out / MANIFEST_FILE).is_file():
            whole = read_manifest(out)
            _require_same(out, whole.settings, whole.source_fingerprint, settings, fingerprint)
            for name, file in whole.files.items():
                if not (out / name).is_file() or (out / name).stat().st_size != file.size_bytes:
                    raise LoadbenchError(
                        f"{out / name} has gone or changed since it was written. "
                        f"Delete {out} to convert again."
                    )
            shutil.rmtree(work, ignore_errors=True)
            yield whole
            return
        if (work / _CLAIM_FILE).is_file() and not (work / _REJECTED_FILE).exists():
            stack.enter_context(locked(work / _CLAIM_FILE, wait=False))
            earlier = json.loads((work / _CLAIM_FILE).read_bytes())
            _require_same(
                out, ShardSettings(**earlier["settings"]), earlier["source"], settings, fingerprint
            )
            for draft in out.rglob(".*.tmp"):
                draft.unlink()
        elif set(os.listdir(out)) - {WORK_FOLDER, "lost+found", ".DS_Store"}:
            raise UsageError(f"{out} already holds other files. Choose a new or empty folder.")
        else:
            shutil.rmtree(work, ignore_errors=True)
            work.mkdir()
            claimed = {"settings": settings.model_dump(), "source": fingerprint}
            write_text(work / _CLAIM_FILE, json.dumps(claimed))
            stack.enter_context(locked(work / _CLAIM_FILE, wait=False))
        try:
            yield None
        except BadSource:
            (work / _REJECTED_FILE).touch()
            raise
    shutil.rmtree(work, ignore_errors=True)  # After the lock is let go: NFS keeps an open file.


def _require_same(
    out: Path, then: ShardSettings, source: str, now: ShardSettings, fingerprint: str
) -> None:
    advice = "Choose another output folder, or delete this one to start again."
    for key, value in then:
        if value != getattr(now, key):
            flag = _FLAGS.get(key, "--" + key.replace("_", "-"))
            raise UsageError(f"{out} was written with another value of {flag}: {value}. {advice}")
    if source != fingerprint:
        raise UsageError(f"the source has changed since {out} was written. {advice}")
