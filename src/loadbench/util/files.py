"""Read the text files that users write, replace files whole, and lock them."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from loadbench.util.errors import LoadbenchError


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` when the block ends without an error.

    A crash leaves the old content or the new, never a part. With `durable`, so does a power cut.
    """
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        # The user knows nothing of the draft, so the error names the real file.
        if error.filename in (None, str(draft)):
            error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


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


@contextmanager
def locked(path: Path, *, wait: bool) -> Iterator[None]:
    """Hold a file or folder against other processes, until the block or the process ends.

    It is an error if it is held and `wait` is false. Where the system or the file
    system has no locks, the work goes on without one. On NFS, a folder's lock is the host's alone.
    """
    if sys.platform == "win32":
        yield
        return
    import fcntl

    # An exclusive lock on NFS needs a file open for writing, which a folder cannot be.
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    operation = fcntl.LOCK_EX
    if not wait:
        operation |= fcntl.LOCK_NB
    try:
        try:
            fcntl.flock(descriptor, operation)
        except BlockingIOError:
            raise LoadbenchError(
                f"another run is writing to {path}. Wait for it, or choose another folder."
            ) from None
        except OSError:
            pass  # This file system has no locks.
        yield
    finally:
        os.close(descriptor)
