"""Convert image folders to shards.

Shards are written in a work folder, each with a receipt, so that a run can be resumed. When all
are done they are renamed into place, and the metadata follows.
"""

import csv
import hashlib
import io
import json
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from loadbench.data import images
from loadbench.data.manifest import INDEX_FOLDER, MANIFEST_FILE, WORK_FOLDER
from loadbench.data.splits import ImageFiles
from loadbench.schema.manifest import Manifest, ShardSettings, SplitEntry, StoredFile
from loadbench.shard import layout, output, plan
from loadbench.shard.encode import stored_jpeg
from loadbench.shard.verify import sealed
from loadbench.shard.writers import WRITERS
from loadbench.system.cpu import usable_cores
from loadbench.util.files import replacing, write_text

# A few bad files are normal in a scraped dataset. More than this points to a fault, such as an
# unfinished download or a dropped mount, and skipping them would hide it.
MAX_BAD_SHARE = 0.05
TOLERATED_BAD_FILES = 10
# Beyond the cores, since a thread that is flushing a shard to disk leaves its core idle.
FLUSHING_THREADS = 1

Progress = Callable[[int, int], None]
"""Called with the files and the source bytes that were just finished."""


@dataclass(frozen=True)
class _Job:
    """One shard to write, in every format."""

    split: str
    files: ImageFiles
    indices: Sequence[int]
    first_key: int
    stem: Path

    def draft(self, suffix: str) -> Path:
        return self.stem.with_name(f"{self.stem.name}.{suffix}")


@dataclass(frozen=True)
class _Receipt:
    converted: dict[str, str]
    skipped: dict[str, str]
    stored: dict[str, dict[str, int | str]]


def convert(
    splits: Mapping[str, ImageFiles],
    out: Path,
    settings: ShardSettings,
    *,
    workers: int | None = None,
    strict: bool = False,
    progress: Progress = lambda files, size_bytes: None,
) -> Manifest:
    """The same splits and settings give the same bytes, whatever the workers or interruptions."""
    output.refuse_inside_source(out, splits.values())
    fingerprint = _fingerprint(splits)
    with output.claim(out, settings, fingerprint) as whole:
        if whole:
            for split, entry in whole.splits.items():
                _require_few_bad(splits[split], entry.skipped, strict)
            return whole
        jobs = []
        for split, files in splits.items():
            first_key = 0
            for number, indices in enumerate(plan.deal(files, settings)):
                stem = out / WORK_FOLDER / f"{split}-{number}"
                jobs.append(_Job(split, files, indices.data, first_key, stem))
                first_key += len(indices)
        receipts = _write_all(
            jobs, settings, workers or usable_cores() + FLUSHING_THREADS, strict, progress
        )
        return _publish(out, settings, fingerprint, list(zip(jobs, receipts, strict=True)))


def _fingerprint(splits: Mapping[str, ImageFiles]) -> str:
    """A digest of every file's name, label, size and modification time."""
    digest = hashlib.sha256()
    for split, files in splits.items():
        digest.update(f"{split}{files.fingerprint}".encode())
        for path in files.files():
            with suppress(OSError):
                status = os.stat(path)
                digest.update(b"%d %d," % (status.st_size, status.st_mtime_ns))
    return digest.hexdigest()


def _write_all(
    jobs: Sequence[_Job], settings: ShardSettings, workers: int, strict: bool, progress: Progress
) -> list[_Receipt]:
    stop = threading.Event()
    bad: dict[str, dict[str, str]] = {job.split: {} for job in jobs}
    with ThreadPoolExecutor(workers) as pool:
        futures = {pool.submit(_write, job, settings, stop, progress): job for job in jobs}
        try:
            for future in as_completed(futures):
                job = futures[future]
                bad[job.split] |= future.result().skipped
                _require_few_bad(job.files, bad[job.split], strict)
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
    return [future.result() for future in futures]


def _require_few_bad(files: ImageFiles, skipped: Mapping[str, str], strict: bool) -> None:
    allowed = max(int(len(files) * MAX_BAD_SHARE), min(TOLERATED_BAD_FILES, len(files) // 2))
    if len(skipped) > (0 if strict else allowed):
        name, cause = next(iter(skipped.items()))
        why = (
            "--strict is set" if strict else f"More than {allowed:,} of that split's files are bad"
        )
        raise output.BadSource(
            f"{files.root / name} is {cause}. {why}. Mend or remove the bad files, "
            "and run it again."
        )


def _write(
    job: _Job, settings: ShardSettings, stop: threading.Event, progress: Progress
) -> _Receipt:
    with suppress(FileNotFoundError, ValueError):  # A receipt that a power cut lost costs a shard.
        receipt = _Receipt(**json.loads(job.draft("json").read_bytes()))
        progress(len(job.indices), 0)
        return receipt
    receipt = _Receipt({}, {}, {})
    with ExitStack() as stack:
        writers = {
            form: WRITERS[form](
                stack.enter_context(replacing(job.draft(form))), len(job.files.classes)
            )
            for form in settings.formats
        }
        for key, index in enumerate(job.indices, job.first_key):
            if stop.is_set():
                raise InterruptedError
            data = b""
            try:
                data = images.read(job.files.path(index))
                jpeg, oddity = stored_jpeg(data, settings)
            except images.BadImage as error:
                receipt.skipped[job.files.name(index)] = str(error)
            else:
                if oddity:
                    receipt.converted[job.files.name(index)] = oddity
                for writer in writers.values():
                    writer.add(_key(key), jpeg, int(job.files.labels[index]))
            progress(1, len(data))
        for form, writer in writers.items():
            receipt.stored[form] = writer.finish().model_dump()
            receipt.stored[f"{form}.idx"] = _store(
                job.draft(f"{form}.idx"), writer.index()
            ).model_dump()
    write_text(job.draft("json"), json.dumps(vars(receipt)), durable=False)
    return receipt


def _publish(
    out: Path, settings: ShardSettings, fingerprint: str, done: Sequence[tuple[_Job, _Receipt]]
) -> Manifest:
    """Rename the shards into place, then write the metadata. Safe to repeat after a crash."""
    stored: dict[str, StoredFile] = {}
    entries: dict[str, SplitEntry] = {}
    sizes: dict[str, dict[str, int]] = {form: {} for form in settings.formats}
    for split in dict.fromkeys(job.split for job, _ in done):
        own = [(job, receipt) for job, receipt in done if job.split == split]
        filled = [(job, receipt) for job, receipt in own if len(receipt.skipped) < len(job.indices)]
        for number, (job, receipt) in enumerate(filled):
            for form in settings.formats:
                name = layout.shard_name(form, settings, split, number, len(filled))
                index = f"{INDEX_FOLDER}/{Path(name).name}.idx"
                for suffix, target in ((form, name), (f"{form}.idx", index)):
                    (out / target).parent.mkdir(parents=True, exist_ok=True)
                    if job.draft(suffix).exists() or not (out / target).exists():
                        job.draft(suffix).replace(out / target)
                    stored[target] = StoredFile.model_validate(receipt.stored[suffix])
                sizes[form][split] = sizes[form].get(split, 0) + stored[name].size_bytes
        lengths = tuple(len(job.indices) - len(receipt.skipped) for job, receipt in filled)
        entries[split] = SplitEntry(
            samples=sum(lengths),
            shard_samples=lengths,
            sources=f"{INDEX_FOLDER}/{split}-sources.csv",
            converted={k: v for _, receipt in own for k, v in receipt.converted.items()},
            skipped={k: v for _, receipt in own for k, v in receipt.skipped.items()},
        )
        stored[entries[split].sources] = _store(out / entries[split].sources, _sources_csv(filled))
    files = done[0][0].files
    counts = {split: entry.shard_samples for split, entry in entries.items()}
    for form in settings.formats:
        for name, text in layout.metadata(
            form, settings, files.classes, counts, sizes[form]
        ).items():
            stored[name] = _store(out / name, text)
    manifest = Manifest(
        source=os.path.commonpath({job.files.root for job, _ in done}),
        source_fingerprint=fingerprint,
        settings=settings,
        classes=files.classes,
        splits=entries,
        files=stored,
    )
    write_text(out / MANIFEST_FILE, sealed(manifest))
    return manifest


def _sources_csv(shards: Sequence[tuple[_Job, _Receipt]]) -> str:
    """Paths start with ./ so that a spreadsheet never takes one for a formula."""
    text = io.StringIO()
    table = csv.writer(text, lineterminator="\n")
    table.writerow(["shard", "key", "label", "path"])
    for number, (job, receipt) in enumerate(shards):
        for key, index in enumerate(job.indices, job.first_key):
            if (name := job.files.name(index)) not in receipt.skipped:
                table.writerow([number, _key(key), job.files.labels[index], f"./{name}"])
    return text.getvalue()


def _key(number: int) -> str:
    return f"{number:09}"


def _store(path: Path, text: str) -> StoredFile:
    write_text(path, text)
    data = text.encode(errors="surrogateescape")
    return StoredFile(size_bytes=len(data), xxh128=xxhash.xxh128_hexdigest(data))
