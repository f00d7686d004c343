"""Tell whether a file, a link or a folder is still as it was."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

_CHUNK_BYTES = 1 << 20


def of_bytes(data: bytes) -> bytes:
    """Compute what `of_path` gives for a file with this content."""
    return xxhash.xxh128_hexdigest(data).encode()


def of_path(path: Path) -> bytes:
    """Digest a link's target, a file's content, or a folder's files and their contents."""
    if path.is_symlink():
        return of_bytes(os.fsencode(path.readlink()))
    if path.is_dir():
        return _of_stamps(path) + b" " + _of_contents(path)
    return _of_file(str(path))


def matches(path: Path, checksum: bytes) -> bool:
    """Compare with what `of_path` gave.

    A folder may hold tens of gigabytes, so it is read only if a file's size or times differ.
    """
    if path.is_symlink() or not path.is_dir():
        return of_path(path) == checksum
    stamps, _, contents = checksum.partition(b" ")
    return _of_stamps(path) == stamps or _of_contents(path) == contents


def _of_stamps(folder: Path) -> bytes:
    stamps = []
    for name, file in _files(folder).items():
        status = os.stat(file)
        # A program can set a file's modification time back, but not its change time.
        stamps.append((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return of_bytes(ascii(stamps).encode())


def _of_contents(folder: Path) -> bytes:
    files = _files(folder)
    with ThreadPoolExecutor() as pool:  # A network drive answers many reads at once.
        digests = list(zip(files, pool.map(_of_file, files.values()), strict=True))
    return of_bytes(ascii(digests).encode())


def _of_file(path: str) -> bytes:
    digest = xxhash.xxh128()
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest().encode()


def _files(folder: Path) -> dict[str, str]:
    """List every file's path, by its name below the folder, in a fixed order."""
    paths = []
    for parent, _, names in os.walk(folder):
        paths += [os.path.join(parent, name) for name in names]
    return {path.removeprefix(str(folder)): path for path in sorted(paths)}
