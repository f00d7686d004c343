"""The TFRecord container and the `tf.train.Example` inside it, without TensorFlow.

A record is a length, its checksum, the payload and its checksum. The payload is this protocol
buffer, with the fields' numbers on the right:

    Example   { Features features = 1 }
    Features  { repeated Entry feature = 1 }
    Entry     { string key = 1; Feature value = 2 }
    Feature   { BytesList = 1; FloatList = 2; Int64List = 3 }
    BytesList, Int64List { repeated value = 1 }
"""

import struct
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import google_crc32c

from loadbench.data.index import Span
from loadbench.data.tars import GZIP_START
from loadbench.remote.url import Location
from loadbench.util.errors import LoadbenchError

LENGTH_BYTES = 8
CHECKSUM_BYTES = 4
HEAD_BYTES = LENGTH_BYTES + CHECKSUM_BYTES
# Protocol buffers cannot be larger.
MAX_RECORD_BYTES = 2**31 - 1

# Field numbers.
_FEATURES = 1
_ENTRY = 1
_ENTRY_KEY = 1
_ENTRY_VALUE = 2
_BYTES_LIST = 1
_INT64_LIST = 3
_LIST_VALUE = 1

# Wire types: the low three bits of a field's tag, which say how its size is found.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_SIZES_BYTES = {1: 8, 5: 4}
_MAX_VARINT_BYTES = 10

Feature = bytes | int | None
"""The first value of a bytes or int64 feature; None for any other."""


def frame(payload: bytes) -> tuple[bytes, bytes, bytes]:
    """Make a record, in the pieces that are written one after another."""
    length = struct.pack("<Q", len(payload))
    return length + _checksum(length), payload, _checksum(payload)


def record_spans(path: Location) -> Iterator[Span]:
    """Yield each record's offset and size, framing included. On a disk, only heads are read."""
    with path.open("rb", buffering=0) as file:
        yield from _spans(file, path)


def examples(path: Location) -> Iterator[dict[str, Feature]]:
    """Yield the features of each record in a file."""
    with path.open("rb") as file:
        for offset, size in _spans(file, path):
            file.seek(offset)
            try:
                yield parse_record(file.read(size))
            except ValueError:
                raise LoadbenchError(
                    f"the record at byte {offset:,} of {path} is not a tf.train.Example. "
                    "Give records with an image and a label feature."
                ) from None


def _spans(file: BinaryIO, path: Location) -> Iterator[Span]:
    end = path.stat().st_size
    offset = 0
    while offset < end:
        file.seek(offset)
        head = file.read(HEAD_BYTES)
        length = int.from_bytes(head[:LENGTH_BYTES], "little")
        size = HEAD_BYTES + length + CHECKSUM_BYTES
        head_is_sound = head[LENGTH_BYTES:] == _checksum(head[:LENGTH_BYTES])
        if not head_is_sound and offset == 0 and head.startswith(GZIP_START):
            raise LoadbenchError(f"{path} is compressed. Decompress it with gunzip first.")
        if not head_is_sound or length > MAX_RECORD_BYTES or offset + size > end:
            raise LoadbenchError(
                f"{path} is truncated, damaged or not a TFRecord file, at byte {offset:,}. "
                "Copy or write it again."
            )
        yield offset, size
        offset += size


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
    label_feature = _field(_INT64_LIST, _field(_LIST_VALUE, _varint(label)))
    label_entry = _field(_ENTRY, _field(_ENTRY_KEY, b"label") + _field(_ENTRY_VALUE, label_feature))
    # What precedes the image is built on its own, from the inside out, to copy the image once.
    head = _field_head(_LIST_VALUE, len(image))
    head = _field_head(_BYTES_LIST, len(head) + len(image)) + head
    head = _field_head(_ENTRY_VALUE, len(head) + len(image)) + head
    head = _field(_ENTRY_KEY, b"image") + head
    head = _field_head(_ENTRY, len(head) + len(image)) + head
    head = _field_head(_FEATURES, len(head) + len(image) + len(label_entry)) + head
    return b"".join((head, image, label_entry))


def _field(number: int, body: bytes) -> bytes:
    return _field_head(number, len(body)) + body


def _field_head(number: int, size_bytes: int) -> bytes:
    return bytes([number << 3 | _LENGTH_DELIMITED]) + _varint(size_bytes)


def _varint(value: int) -> bytes:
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
                features[key] = _first_value(parts.get(_ENTRY_VALUE, memoryview(b"")))
    except (IndexError, KeyError) as error:
        raise ValueError("not an Example") from error
    return features


def _first_value(feature: memoryview) -> Feature:
    for kind, values in _fields(feature):
        for _, value in _fields(values):
            if kind == _BYTES_LIST:
                return bytes(value)
            if kind == _INT64_LIST and value:  # Packed or not, the first number comes first.
                number, _ = _read_varint(value, 0)
                if number >= 1 << 63:  # Two's complement.
                    number -= 1 << 64
                return number
    return None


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
