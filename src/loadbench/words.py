"""Read the values that users type, and write the ones that they read."""

import math
import re

from loadbench.errors import UsageError

_SWITCH = {"on": True, "true": True, "yes": True, "1": True}
_SWITCH |= {"off": False, "false": False, "no": False, "0": False}
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


def parse_switch(text: str, label: str) -> bool:
    if text.lower() not in _SWITCH:
        raise UsageError(f"{label} is {text!r}. Give on or off.")
    return _SWITCH[text.lower()]


def parse_duration_s(text: str, label: str) -> float:
    match = re.fullmatch(r"(\d{1,6}\.?\d*|\.\d+) *(s|m|min|h|)", text.strip().lower())
    if not match or not float(match[1]):
        raise UsageError(f"{label} is {text!r}. Give a time above zero, such as 90s, 5m or 1h.")
    return float(match[1]) * _SECONDS[match[2]]


def parse_speed(text: str, label: str) -> float:
    """Bytes per second. A capital B is a byte; b, bit and bps are bits."""
    match = re.fullmatch(r"(\d{1,15}\.?\d*) *([kKmMgGtT]?)(B|b|bit|Bit)(?:/s|ps)?", text.strip())
    if not match or not float(match[1]):
        raise UsageError(
            f"{label} is {text!r}. Give a speed with its unit, as in 25Gbit or 1.1GB/s."
        )
    power = " kmgt".index(match[2].lower() or " ")
    return float(match[1]) * 1000.0**power / (1 if match[3] == "B" else 8)


def switch(value: object) -> str:
    """A setting as it is typed in a flag."""
    return ("on" if value else "off") if isinstance(value, bool) else str(value)


def count(number: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith(("s", "tch")) else "s")
    return f"{number:,} {noun if number == 1 else plural}"


def figure(value: float, digits: int = 3) -> str:
    """A number with no more digits than a measurement can bear."""
    places = digits - 1 - math.floor(math.log10(abs(value))) if value else 0
    return f"{round(value, places):,.{max(places, 0)}f}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{figure(seconds, 2)} s"
    return f"{figure(seconds / 60, 2)} min" if seconds < 6000 else f"{figure(seconds / 3600, 2)} h"


def size(size_bytes: float) -> str:
    power = min(int(math.log10(max(size_bytes, 1)) // 3), 4)
    return f"{figure(size_bytes / 1000**power, 2)} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def printable(text: str) -> str:
    """Text with no control character and no undecodable byte, so that a terminal only shows it."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
