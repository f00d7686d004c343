"""Turn labels, as they are written, into class numbers."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from loadbench.data.protocol import Notify

# "1,000" could be one or a thousand, and so is neither.
_WHOLE_NUMBER = re.compile(r"\+?([0-9]{1,18})([.,](?!000$)0+)?")


def tidy(label: str) -> str:
    """Write a label in one way: a spreadsheet may save 3 as 3.0, and 003 as 3."""
    if match := _WHOLE_NUMBER.fullmatch(label):
        return str(int(match[1]))
    return unicodedata.normalize("NFC", label)


def list_classes(labels: Iterable[str], notify: Notify) -> tuple[str, ...]:
    """Order a table's classes. Names are sorted, and numbers that count from 0 are kept."""
    names = sorted(set(map(tidy, set(labels))))
    if not all(map(_WHOLE_NUMBER.fullmatch, names)):
        spellings: dict[str, str] = {}
        for name in names:
            letters = re.sub(r"[\s\0._*]", "", unicodedata.normalize("NFKC", name).casefold())
            first = spellings.setdefault(letters, name)
            if first != name:
                notify(f"{first!r} and {name!r} are two classes. If they are one, spell it alike.")
                break
        words = {word for name in names for word in re.split(r"[ ,;]+", name)}
        if len(words) < len(names):
            notify(
                f"Labels such as {max(names, key=len)!r} look like lists of several. Each "
                f"different list is taken for one class, which makes {len(names):,}."
            )
        return tuple(names)
    numbers = sorted(map(int, names))
    # Numbers with wider gaps are ids, and would make a model of mostly unused outputs.
    if numbers[0] == 0 and numbers[-1] < 2 * len(numbers):
        return tuple(map(str, range(numbers[-1] + 1)))
    notify(
        f"The table's labels run from {numbers[0]} to {numbers[-1]}. They are numbered from 0 to "
        f"{len(numbers) - 1} in that order, and `loader.classes` has the table's own numbers."
    )
    return tuple(map(str, numbers))


def class_numbers(labels: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    """Number the labels that name one of `classes`, if need be in another letter case."""
    exact = {name: number for number, name in enumerate(classes)}
    loose: dict[str, list[int]] = {}
    for name, number in exact.items():
        loose.setdefault(tidy(name).casefold(), []).append(number)
    numbers = {}
    for label in set(labels):
        alike = loose.get(tidy(label).casefold(), [])
        if label in exact:
            numbers[label] = exact[label]
        elif len(alike) == 1:
            numbers[label] = alike[0]
    return numbers
