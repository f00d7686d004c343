"""The TFRecord container and the `tf.train.Example` inside it, without TensorFlow.

A record is a length, its checksum, the payload and its checksum. The payload is this protocol
buffer, with the fields' numbers on the right:

    Example   { Features features = 1 }
    Features  { repeated Entry feature = 1 }
    Entry     { string key = 1; Feature value = 2 }
    Feature   { BytesList = 1; FloatList = 2; Int64List = 3 }
    BytesList, Int64List { repeated value = 1 }
"""

import gzip
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from typing import BinaryIO

import google_crc32c

from loadbench.data.index import Span
from loadbench.data.tars import GZIP_START, MAX_MEMBER_BYTES
from loadbench.remote.url import Location, Url
from loadbench.util.errors import LoadbenchError

LENGTH_BYTES = 8
CHECKSUM_BYTES = 4
HEAD_BYTES = LENGTH_BYTES + CHECKSUM_BYTES
MAX_RECORD_BYTES = MAX_MEMBER_BYTES
# Enough of a compressed file to unpack the head of its first record.
_SNIFF_BYTES = 4096

# Field numbers.
_FEATURES = 1
_ENTRY = 1
_ENTRY_KEY = 1
_ENTRY_VALUE = 2
_BYTES_LIST = 1
_FLOAT_LIST = 2
_INT64_LIST = 3
_LIST_VALUE = 1

# Wire types: the low three bits of a field's tag, which say how its size is found.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_SIZES_BYTES = {1: 8, 5: 4}
_MAX_VARINT_BYTES = 10


class Unread(Enum):
    """A feature that can be neither an image nor a label. The value completes "it has ..."."""

    EMPTY = "no value"
    SEVERAL = "several values"
    FLOAT = "a floating-point value"


Feature = bytes | int | Unread


def frame(payload: bytes) -> tuple[bytes, bytes, bytes]:
    """Make a record, in the pieces that are written one after another."""
    length = struct.pack("<Q", len(payload))
    return length + _checksum(length), payload, _checksum(payload)


def record_spans(path: Location) -> Iterator[Span]:
    """Yield each record's offset and size, framing included. On a disk, only heads are read."""
    return (span for span, _ in _records(path, read_payloads=False))


def examples(path: Location) -> Iterator[dict[str, Feature]]:
    """Yield the features of each record in a file."""
    return (features for _, features in placed_examples(path))


def placed_examples(path: Location) -> Iterator[tuple[Span, dict[str, Feature]]]:
    """Yield where each record lies, and its features."""
    for (offset, size), payload in _records(path, read_payloads=True):
        try:
            features = parse_example(payload)
        except ValueError:
            raise LoadbenchError(
                f"the record at byte {offset:,} of {path} is not a tf.train.Example. "
                "Give records with an image and a label feature."
            ) from None
        yield (offset, size), features


def is_record_file(path: Location) -> bool:
    """Tell from a file's first bytes whether it holds records, compressed or not."""
    start = _read_start(path)
    return _is_head(start[:HEAD_BYTES]) or _is_head(_unpacked_head(start))


def is_compressed(path: Location) -> bool:
    """Tell whether a file of records is gzipped. Refuses TensorFlow's other compression."""
    return _is_gzipped(_read_start(path), path)


def _read_start(path: Location) -> bytes:
    if isinstance(path, Url):
        return path.read(0, _SNIFF_BYTES)
    with path.open("rb") as file:
        return file.read(_SNIFF_BYTES)


def _is_gzipped(start: bytes, path: Location) -> bool:
    if _is_head(start[:HEAD_BYTES]):  # A record's length may begin with gzip's two bytes.
        return False
    if start.startswith(GZIP_START):
        return True
    if _is_head(_unpacked_head(start)):
        raise LoadbenchError(
            f"{path} holds TFRecords compressed with ZLIB, and loadbench reads only GZIP. "
            "Decompress it with pigz -dz."
        )
    return False


def _unpacked_head(start: bytes) -> bytes:
    with suppress(zlib.error):
        gzip_or_zlib = zlib.MAX_WBITS | 32
        return zlib.decompressobj(gzip_or_zlib).decompress(start, HEAD_BYTES)
    return b""


def _is_head(head: bytes) -> bool:
    return head[LENGTH_BYTES:] == _checksum(head[:LENGTH_BYTES])


def _records(path: Location, *, read_payloads: bool) -> Iterator[tuple[Span, bytes]]:
    """Yield each record's span and payload. In a gzipped file, spans are of unpacked bytes."""
    offset = 0
    try:
        with path.open("rb", buffering=0) as stored:
            file: BinaryIO | gzip.GzipFile = stored
            gzipped = _is_gzipped(stored.read(_SNIFF_BYTES), path)
            stored.seek(0)
            if gzipped:
                file = gzip.GzipFile(fileobj=stored)
            end = path.stat().st_size
            while head := file.read(HEAD_BYTES):
                length = _payload_length(head, path, offset)
                size = HEAD_BYTES + length + CHECKSUM_BYTES
                if not gzipped and offset + size > end:
                    raise EOFError
                payload = b""
                if read_payloads:
                    payload = file.read(length)
                if file.seek(offset + size) < offset + size:
                    raise EOFError
                yield (offset, size), payload
                offset += size
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise _damaged(path, offset) from None


def _payload_length(head: bytes, path: Location, offset: int) -> int:
    if not _is_head(head):
        raise _damaged(path, offset)
    length = int.from_bytes(head[:LENGTH_BYTES], "little")
    if length > MAX_RECORD_BYTES:
        raise LoadbenchError(
            f"the record at byte {offset:,} of {path} has {length:,} bytes, over the limit of "
            f"{MAX_RECORD_BYTES >> 20:,} MiB. Write the file again without it."
        )
    return length


def _damaged(path: Location, offset: int) -> LoadbenchError:
    return LoadbenchError(
        f"{path} is truncated, damaged or not a TFRecord file, at byte {offset:,}. "
        "Copy or write it again."
    )


def _checksum(data: bytes) -> bytes:
    """Compute TFRecord's masked CRC-32C."""
    crc = google_crc32c.value(data)
    rotated = crc >> 15 | crc << 17
    return struct.pack("<I", (rotated + 0xA282EAD8) & 0xFFFFFFFF)


def index_text(spans: Iterable[Span]) -> str:
    """Write an index in DALI's format: one line for each record."""
    return "".join(f"{offset} {size}\n" for offset, size in spans)


def build_index(path: Location) -> str:
    return index_text(record_spans(path))


def build_example(image: bytes, label: int) -> bytes:
    """Encode an Example with the features `image` and `label`."""
    label_entry = _label_entry(label)
    # What precedes the image is built on its own, from the inside out, to copy the image once.
    head = _field_head(_LIST_VALUE, len(image))
    head = _field_head(_BYTES_LIST, len(head) + len(image)) + head
    head = _field_head(_ENTRY_VALUE, len(head) + len(image)) + head
    head = _field(_ENTRY_KEY, b"image") + head
    head = _field_head(_ENTRY, len(head) + len(image)) + head
    head = _field_head(_FEATURES, len(head) + len(image) + len(label_entry)) + head
    return b"".join((head, image, label_entry))


@lru_cache(maxsize=1 << 15)  # Above ImageNet-21k's classes.
def _label_entry(label: int) -> bytes:
    feature = _field(_INT64_LIST, _field(_LIST_VALUE, varint(label)))
    return _field(_ENTRY, _field(_ENTRY_KEY, b"label") + _field(_ENTRY_VALUE, feature))


def _field(number: int, body: bytes) -> bytes:
    return _field_head(number, len(body)) + body


def _field_head(number: int, size_bytes: int) -> bytes:
    return bytes([number << 3 | _LENGTH_DELIMITED]) + varint(size_bytes)


def varint(value: int) -> bytes:
    """Encode a number seven bits at a time, as protocol buffers and Snappy do."""
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def parse_record(record: bytes | memoryview) -> dict[str, Feature]:
    """Parse the Example in a framed record. Like DALI, this does not check its checksum."""
    return parse_example(memoryview(record)[HEAD_BYTES:-CHECKSUM_BYTES])


def parse_example(payload: bytes | memoryview) -> dict[str, Feature]:
    """Get an Example's features by name. Raises `ValueError` if the bytes are not an Example."""
    features: dict[str, Feature] = {}
    try:
        for _, entries in _fields(memoryview(payload)):
            for _, entry in _fields(entries):
                parts = dict(_fields(entry))
                key = bytes(parts[_ENTRY_KEY]).decode()
                features[key] = _only_value(parts.get(_ENTRY_VALUE, memoryview(b"")))
    except (IndexError, KeyError) as error:
        raise ValueError("not an Example") from error
    return features


def _only_value(feature: memoryview) -> Feature:
    found: Feature = Unread.EMPTY
    for kind, values in _fields(feature):
        for _, value in _fields(values):
            if found is not Unread.EMPTY:
                return Unread.SEVERAL
            if kind == _BYTES_LIST:
                found = bytes(value)
            elif kind == _INT64_LIST and value:
                found = _only_number(value)
            elif kind == _FLOAT_LIST and value:
                found = Unread.FLOAT if len(value) == struct.calcsize("f") else Unread.SEVERAL
    return found


def _only_number(packed: memoryview) -> Feature:
    number, end = _read_varint(packed, 0)
    if end < len(packed):
        return Unread.SEVERAL
    number %= 1 << 64
    if number >= 1 << 63:  # Two's complement.
        number -= 1 << 64
    return number


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield the number and the bytes of each field in a message."""
    offset = 0
    while offset < len(message):
        tag, offset = _read_varint(message, offset)
        wire_type = tag & 7
        if wire_type == _LENGTH_DELIMITED:
            size, offset = _read_varint(message, offset)
        elif wire_type == _VARINT:
            _, end = _read_varint(message, offset)
            size = end - offset
        else:
            size = _FIXED_SIZES_BYTES[wire_type]
        if offset + size > len(message):
            raise IndexError
        yield tag >> 3, message[offset : offset + size]
        offset += size


def _read_varint(data: memoryview, offset: int) -> tuple[int, int]:
    """Return the number at an offset, and the offset after it."""
    value = 0
    for place in range(_MAX_VARINT_BYTES):
        byte = data[offset + place]
        value |= (byte & 0x7F) << (7 * place)
        if byte < 0x80:
            return value, offset + place + 1
    raise IndexError
