"""Write values for people to read."""

import math

# A duration moves to the next larger unit when it would need three digits.
_MAX_IN_UNIT = 100
_SIZE_UNITS = ("B", "kB", "MB", "GB", "TB")


def flag_value(value: object) -> str:
    """Write a setting's value as it is typed in a flag: booleans are "on" and "off"."""
    if value is True:
        return "on"
    if value is False:
        return "off"
    return str(value)


def count(number: int, noun: str) -> str:
    """Write a number with its noun, as in "1 worker" and "1,000 classes"."""
    if number == 1:
        return f"{number} {noun}"
    if noun.endswith(("s", "tch")):
        return f"{number:,} {noun}es"
    return f"{number:,} {noun}s"


def figure(value: float, digits: int = 3) -> str:
    """Write a number to a few significant digits, as in "1,230" and "0.0123"."""
    if value == 0:
        return "0"
    # Rounding may carry into another digit, as from 99.99 to 100.
    magnitude = math.floor(math.log10(abs(float(f"{value:.{digits}g}"))))
    decimals = digits - 1 - magnitude
    return f"{round(value, decimals):,.{max(decimals, 0)}f}"


def duration(seconds: float) -> str:
    """Write a time in seconds, minutes or hours, as in "2.5 min"."""
    minutes = seconds / 60
    if seconds < _MAX_IN_UNIT:
        return f"{figure(seconds, 2)} s"
    if minutes < _MAX_IN_UNIT:
        return f"{figure(minutes, 2)} min"
    return f"{figure(seconds / 3600, 2)} h"


def size(size_bytes: float) -> str:
    """Write a number of bytes in decimal units, as in "1.5 GB"."""
    power = int(math.log10(max(size_bytes, 1)) // 3)
    power = min(power, len(_SIZE_UNITS) - 1)
    return f"{figure(size_bytes / 1000**power, 2)} {_SIZE_UNITS[power]}"


def shortened(text: str, most: int = 80) -> str:
    """Leave out the middle of text that is too long for an error to quote."""
    if len(text) <= most:
        return text
    return f"{text[: most // 2]}...{text[-(most // 4) :]}"


def printable(text: str) -> str:
    """Escape control characters and undecodable bytes, so that a terminal only shows the text."""
    return "".join(map(_printable_character, text))


def _printable_character(character: str) -> str:
    if character.isprintable() or character == "\n":
        return character
    return character.encode("unicode_escape").decode()
