"""Read the text files that users write, replace files whole, and lock folders."""

import errno
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from loadbench.util.errors import BusyError

LOCK_FILE = ".loadbench.lock"
"""Lies in a folder while it is locked. One that a killed process left holds nothing."""
# Reports are written without the folder's lock, and take seconds. An older draft has no writer.
ABANDONED_AFTER_S = 60

_DRAFT_PREFIX = ".loadbench-"
_DRAFT_SUFFIX = ".tmp"
# What a network file system answers if it was mounted without locks.
_NO_LOCKS = (errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` when the block ends without an error.

    A crash leaves the old content or the new, never a part. With `durable`, so does a power cut.
    """
    try:
        # A temporary file would be private. A file in a temporary folder follows the umask.
        with tempfile.TemporaryDirectory(
            _DRAFT_SUFFIX, _DRAFT_PREFIX, path.parent, ignore_cleanup_errors=True
        ) as folder:
            draft = Path(folder, "draft")
            with draft.open("wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        # The user knows nothing of the draft, so the error names the real file.
        drafts = os.path.abspath(path.parent / _DRAFT_PREFIX)
        if error.filename is None or os.path.abspath(error.filename).startswith(drafts):
            error.filename = str(path)
        raise


def read_user_text(path: Path) -> str:
    """Read UTF-8, UTF-16 or Windows-1252, with no byte-order mark and with Unix line ends."""
    from bs4 import UnicodeDammit  # Slow to import, and `--help` reads no file.

    data = path.read_bytes()
    if not data:  # The library would log that it could not decode it.
        return ""
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "cp1252"])
    text = decoded.unicode_markup or ""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_text(path: Path, text: str, *, durable: bool = True) -> None:
    """Write UTF-8. Bytes of a file name that are not UTF-8 are written as they were."""
    with replacing(path, durable=durable) as file:
        file.write(text.encode(errors="surrogateescape"))


def remove(path: Path) -> None:
    """Remove a file, a link or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path, *, wait: bool) -> Iterator[None]:
    """Hold a folder against other runs, until the block or the process ends.

    The folder is made if it is missing, and is cleared of the drafts that killed runs left.
    Raises `BusyError` if it is held and `wait` is false.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with holding(folder / LOCK_FILE, wait=wait):
        for draft in folder.glob(f"{_DRAFT_PREFIX}*{_DRAFT_SUFFIX}"):
            with suppress(FileNotFoundError):
                if time.time() - draft.stat().st_mtime > ABANDONED_AFTER_S:
                    remove(draft)
        yield


@contextmanager
def holding(lock_file: Path, *, wait: bool) -> Iterator[None]:
    """Hold a lock, whose file exists meanwhile. A file system with no locks gives no protection."""
    from filelock import FileLock, Timeout  # Slow to import, and most processes take no lock.

    lock = FileLock(lock_file, blocking=wait, thread_local=False)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock)
        except Timeout:
            raise BusyError(
                f"another run is writing to {lock_file.parent}. Wait for it, or choose another "
                "folder."
            ) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
        try:
            yield
        finally:
            # Removed while still held, since filelock tries again if it wins a file with no name.
            if lock.is_locked:  # It is not, in a forked child.
                with suppress(OSError):
                    lock_file.unlink()
