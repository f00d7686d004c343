"""Find backends through the entry-point group `loadbench.backends`."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from loadbench.backend.contract import Backend, Knob
from loadbench.schema.axes import Value
from loadbench.util.errors import LoadbenchError, UsageError, unknown
from loadbench.util.parsing import OneOf, Share, Switch, WholeNumber

GROUP = "loadbench.backends"
# The baseline that every gain is measured against.
STOCK_BACKEND = "imagefolder"
# What `create_loader` uses unless it is given another.
DEFAULT_BACKEND = "turbo"

# An integer knob may be a size in bytes, so its limit is far above that of a count.
_INTEGER_KNOB = WholeNumber(least=1, most=10**12)


@cache
def _entries() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=GROUP)}


def names() -> list[str]:
    """List the installed backends, without loading any."""
    return sorted(_entries())


@cache
def get(name: str) -> Backend:
    """Load a backend, or raise an error that says why it is unknown or broken."""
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
    """Load every backend whose class is not broken."""
    backends = {}
    for name in names():
        with suppress(LoadbenchError):
            backends[name] = get(name)
    return backends


def resolve_options(name: str, given: Mapping[str, Value]) -> dict[str, Value]:
    """Check the given values, typed or as text, and fill in the default of every other knob."""
    knobs = get(name).knobs
    unknown_keys = [key for key in given if key not in knobs]
    if unknown_keys and not knobs:
        raise UsageError(f"backend {name!r} has no knobs, so it cannot take {unknown_keys[0]!r}.")
    if unknown_keys:
        raise unknown(f"{name} knob", unknown_keys[0], knobs)
    return {
        key: _check_value(knob, given.get(key, knob.default), label=f"{name}.{key}")
        for key, knob in knobs.items()
    }


def _check_value(knob: Knob, value: Value, label: str) -> Value:
    if isinstance(knob.default, bool):
        return Switch()(value, label)
    if isinstance(knob.default, int):
        value = _INTEGER_KNOB(value, label)
    if isinstance(knob.default, float):
        value = Share()(value, label)
    if not knob.choices:
        return value
    choices_by_word = {str(choice).lower(): choice for choice in knob.choices}
    word = OneOf(tuple(choices_by_word))(value, label)
    return choices_by_word[word]
