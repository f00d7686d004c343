"""Write values for people to read."""

import math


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
