"""Read text as editors and spreadsheets save it."""

import codecs
from pathlib import Path


def read_user_text(path: Path) -> str:
    """UTF-8, UTF-16 or Windows-1252, without a byte-order mark and with Unix line ends."""
    data = path.read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")
