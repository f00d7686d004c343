"""`loadbench shard`."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from loadbench.cli.console import file_progress, notify, say
from loadbench.cli.types import number, paths
from loadbench.util.errors import LoadbenchError, UsageError
from loadbench.util.formatting import count, size
from loadbench.util.redact import is_url, redacted

if TYPE_CHECKING:
    from loadbench.schema.manifest import Manifest

# The manifest lists every bad file; the terminal shows the first few.
SHOWN_FILES = 10
_FORMATS = ("webdataset", "tfds")


def _local(text: str) -> Path:
    if is_url(text):
        raise UsageError(f"{redacted(text)} is a URL. Convert on a local disk, then upload.")
    return Path(text)


@click.command()
@click.argument("source", type=_local, shell_complete=paths)
@click.argument("out", type=_local, shell_complete=paths, required=False)
@click.option(
    "--format",
    "formats",
    type=click.Choice(_FORMATS, case_sensitive=False),
    multiple=True,
    help="Write only this format.  [default: both]",
)
@click.option(
    "--short-side",
    **number(metavar="PIXELS"),
    help="Shrink larger images to this short side, with antialiasing.",
)
@click.option(
    "--quality",
    **number(1, 100),
    help="Re-encode every image at this JPEG quality, up to 100. Resized ones get 90 without it.",
)
@click.option(
    "--total-workers",
    **number(),
    default=64,
    show_default=True,
    help="Workers × ranks that will read. The shard count is a multiple.",
)
@click.option("--shards", **number(1, 99_999), help="An exact shard count for each split.")
@click.option(
    "--seed",
    **number(0, 2**32 - 1),
    default=0,
    help="Seed of the shuffle.  [default: 0]",
)
@click.option(
    "--check",
    type=click.Choice(["quick", "full"]),
    default="quick",
    show_default=True,
    help="Check each file's structure, or decode it too.",
)
@click.option("--strict", is_flag=True, help="Fail on a bad file, instead of skipping it.")
@click.option("--workers", **number(1, 1024), help="Threads.  [default: usable cores + 1]")
@click.option("--dry-run", is_flag=True, help="Try a sample, and predict the size and the time.")
@click.option("--verify", is_flag=True, help="Check the shards in SOURCE against their checksums.")
def shard(
    source: Path,
    out: Path | None,
    formats: tuple[str, ...],
    check: str,
    strict: bool,
    workers: int | None,
    verify: bool,
    dry_run: bool,
    **choices: Any,
) -> None:
    """Convert an image folder to WebDataset and TFDS shards.

    The source is only read. OUT is SOURCE-shards unless given. After an interruption, the same
    command goes on where it stopped.

    \b
    Examples:
      loadbench shard imagenet/
      loadbench shard imagenet/ /fast/imagenet --format webdataset --short-side 320
      loadbench shard --verify imagenet-shards/
    """
    if verify:
        _verify(out or source)
        return
    from loadbench.data.manifest import MANIFEST_FILE
    from loadbench.data.names import default_output, tfds_name
    from loadbench.schema.manifest import ShardSettings
    from loadbench.shard.convert import convert
    from loadbench.shard.plan import folder_splits

    source = Path(os.path.abspath(source.expanduser()))
    out = out.expanduser() if out else default_output(source)
    splits = folder_splits(source, notify)
    settings = ShardSettings(
        formats=tuple(form for form in _FORMATS if form in formats or not formats),  # type: ignore[misc]
        name=tfds_name(source.name),
        full_check=check == "full",
        **choices,
    )
    if dry_run:
        from loadbench.commands.dry_run import predictions

        for line in predictions(splits, out, settings, workers):
            say(line)
        return
    already = (out / MANIFEST_FILE).is_file()
    with file_progress("Converting", sum(map(len, splits.values()))) as progress:
        manifest = convert(splits, out, settings, workers=workers, strict=strict, progress=progress)
    _summarise(manifest, out, "Already written" if already else "Wrote")


def _summarise(manifest: "Manifest", out: Path, verb: str) -> None:
    from loadbench.data.manifest import MANIFEST_FILE

    total = size(sum(file.size_bytes for file in manifest.files.values()))
    formats = " and ".join(manifest.settings.formats)
    say(f"{verb} {out}: {formats}, {count(len(manifest.classes), 'class')}, {total}")
    for name, split in manifest.splits.items():
        shards = count(len(split.shard_samples), "shard")
        say(f"  {name}: {count(split.samples, 'image')} in {shards}")
        for action, files in (("Skipped", split.skipped), ("Re-encoded", split.converted)):
            for path, cause in list(files.items())[:SHOWN_FILES]:
                notify(f"  {action} {path}: {cause}")
            if (more := len(files) - SHOWN_FILES) > 0:
                notify(f"  {action} {more:,} more, listed in {MANIFEST_FILE}")
    say(f"Next: loadbench sweep {shlex.join([manifest.source, str(out)])}")


def _verify(out: Path) -> None:
    from loadbench.shard.verify import faults, open_output

    if not out.is_dir():
        raise UsageError(f"{out} is not a folder. Give the folder that `shard` wrote.")
    files = len(open_output(out).files)
    with file_progress("Verifying", files) as progress:
        found = faults(out, progress)
    for name, fault in found.items():
        say(f"{out / name} {fault}")
    if found:
        raise LoadbenchError(
            f"{out} differs from what was written, in {count(len(found), 'file')}. "
            "Copy those again, or convert the source again."
        )
    say(f"All {files:,} files in {out} match their checksums.")
