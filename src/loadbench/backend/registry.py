"""Find backends through the entry-point group `loadbench.backends`."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from loadbench.backend.contract import Backend, Knob
from loadbench.schema.axes import Value
from loadbench.util.errors import LoadbenchError, UsageError, unknown
from loadbench.util.parsing import Switch

GROUP = "loadbench.backends"
STOCK_BACKEND, DEFAULT_BACKEND = "imagefolder", "turbo"


@cache
def _entries() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=GROUP)}


def names() -> list[str]:
    return sorted(_entries())


@cache
def get(name: str) -> Backend:
    if name not in _entries():
        raise unknown("backend", name, names())
    try:
        backend: Backend = _entries()[name].load()()
    except Exception as error:
        raise LoadbenchError(
            f"backend {name!r} is broken: {type(error).__name__}: {error}. "
            "Reinstall the package that provides it."
        ) from error
    return backend


def working() -> dict[str, Backend]:
    """Every backend whose class loads."""
    backends = {}
    for name in names():
        with suppress(LoadbenchError):
            backends[name] = get(name)
    return backends


def resolve_options(name: str, given: Mapping[str, Value]) -> dict[str, Value]:
    """A checked value for every knob of a backend. Given values may be text, as flags are."""
    knobs = get(name).knobs
    for key in given:
        if key not in knobs:
            if not knobs:
                raise UsageError(f"backend {name!r} has no knobs, so it cannot take {key!r}.")
            raise unknown(f"{name} knob", key, knobs)
    return {
        key: _checked(f"{name}.{key}", knob, given.get(key, knob.default))
        for key, knob in knobs.items()
    }


def _checked(label: str, knob: Knob, value: Value) -> Value:
    text = str(value).strip()
    if isinstance(knob.default, bool):
        return Switch()(text, label)
    if isinstance(knob.default, int):
        if not text.isdecimal() or int(text) < 1:
            raise UsageError(f"{label} is {text!r}. Give a whole number of 1 or more.")
        value = int(text)
    if not knob.choices:
        return value
    choices = {str(choice).lower(): choice for choice in knob.choices}
    if text.lower() not in choices:
        raise unknown(label, text, choices)
    return choices[text.lower()]
