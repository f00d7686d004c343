"""A seekable file over range requests, for readers that go through it in order."""

import io
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

# At 100 MB/s, a block takes about as long as a distant server takes to answer.
BLOCK_BYTES = 4 << 20
BLOCKS_AHEAD = 2


class BlockFile(io.RawIOBase):
    """A block arrives whole or is asked for again, so a dropped connection loses nothing."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size, self._at = read, size, 0
        self._blocks: dict[int, Future[bytes]] = {}
        self._pool = ThreadPoolExecutor(BLOCKS_AHEAD)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        parts, end = [], self._size if size < 0 else min(self._at + size, self._size)
        while self._at < end:
            number, start = divmod(self._at, BLOCK_BYTES)
            parts.append(self._block(number)[start : start + end - self._at])
            self._at += len(parts[-1])
        return b"".join(parts)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._blocks = {}
        super().close()

    def _block(self, number: int) -> bytes:
        if number + BLOCKS_AHEAD not in self._blocks or number not in self._blocks:
            # The one before stays, as readers step back to the start of a record.
            kept = {n: block for n, block in self._blocks.items() if n == number - 1}
            self._blocks = kept | {
                n: self._blocks.get(n)
                or self._pool.submit(self._read, n * BLOCK_BYTES, BLOCK_BYTES)
                for n in range(number, number + BLOCKS_AHEAD + 1)
            }
        return self._blocks[number].result()
