"""Make settings from flags, from a TOML file, or from a program's arguments."""

import re
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from loadbench.schema.axes import Value
from loadbench.settings.model import OPTIONS, Settings, flag_name
from loadbench.util.errors import UsageError, unknown
from loadbench.util.files import read_user_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

CONFIG_VERSION = 1

_RANGE = re.compile(r"([0-9]{1,4}) ?(?:-|\.\.) ?([0-9]{1,4})")


def checked(values: Mapping[str, Any], label: Callable[[str], str] = str) -> Settings:
    """Check options' values, which may be typed or be text. Errors call an option `label(name)`."""
    accepted = {name: _checked(name, value, label(name)) for name, value in values.items()}
    return Settings().but(**accepted)


def from_flags(
    data: Iterable[str] = (),
    knobs: Iterable[str] = (),
    current: str | None = None,
    **flags: Any,
) -> Settings:
    """Read the command line's values. A flag that was not given is None, False or empty."""
    given = {name: value for name, value in flags.items() if value not in (None, (), False)}
    settings = checked(given, flag_name).but(data=tuple(data), knobs=_knob_flags(knobs))
    if current is not None:
        settings = settings.but(current=current_settings(current))
    return settings.relative_to(Path())


def from_file(path: Path) -> Settings:
    """Read a TOML file. Its keys are the flags' names, and a table holds a backend's knobs."""
    document = _read_toml(path)
    version = document.pop("version", CONFIG_VERSION)
    if str(version) != str(CONFIG_VERSION):
        raise UsageError(
            f"{path} has version {version!r}, and this loadbench reads {CONFIG_VERSION}. "
            "Upgrade loadbench."
        )
    tables = {key: value for key, value in document.items() if isinstance(value, dict)}
    values = {key: value for key, value in document.items() if key not in tables}
    data = _data_paths(values.pop("data", []), path)
    strangers = [key for key in values if key not in OPTIONS]
    if strangers:
        raise UsageError(f"{path}: {unknown('key', strangers[0], ['data', 'version', *OPTIONS])}")

    settings = checked(values, lambda name: f"{name} in {path}")
    current = tables.pop("current", None)
    if current:
        settings = settings.but(current=current_settings(current))
    knobs = {}
    for backend, table in tables.items():
        for knob, value in table.items():
            knobs[f"{backend}.{plain_key(knob)}"] = items(value, f"{backend}.{knob} in {path}")
    return settings.but(data=data, knobs=knobs).relative_to(path.parent)


def current_settings(given: Mapping[str, Any] | str) -> Settings:
    """Read the user's settings today, from a table or from "workers=8,amp=fp16"."""
    if isinstance(given, str):
        given = _pairs(given)
    axes = {}
    knobs = {}
    for key, value in given.items():
        name = plain_key(key)
        if name in OPTIONS and OPTIONS[name].is_axis:
            axes[name] = value
        else:
            knobs[name] = items(value, f"the current {name}")
    settings = checked(axes, lambda name: f"the current {name}").but(knobs=knobs)
    values = settings.given_values() | knobs
    several = [name for name in values if len(values[name]) > 1]
    if several:
        raise UsageError(
            f"the current {several[0]} has several values. Give the one that you use today."
        )
    return settings


def items(given: Any, label: str) -> tuple[Value, ...]:
    """Flatten a value, a list of values, or text with commas between values."""
    if not isinstance(given, list | tuple | range):
        given = [given]
    values: list[Value] = []
    for value in given:
        if isinstance(value, str):
            values += [part.strip() for part in value.split(",") if part.strip()]
        else:
            values.append(value)
    if not values:
        raise UsageError(f"{label} is empty. Give a value, or leave it out.")
    return tuple(values)


def plain_key(name: str) -> str:
    """Spell a key one way, however it was typed: "Batch-Size" is "batch_size"."""
    return name.strip().lower().replace("-", "_")


def _checked(name: str, given: Any, label: str) -> Any:
    option = OPTIONS[name]
    if not option.is_axis:
        if isinstance(given, list | dict):
            raise UsageError(f"{label} takes one value, not a list or a table.")
        return option.check(given, label)
    values = items(given, label)
    if option.takes_ranges:
        values = tuple(number for value in values for number in _expand_range(value))
    accepted = [option.check(value, label) for value in values]
    return tuple(dict.fromkeys(accepted))


def _expand_range(value: Value) -> Iterable[Value]:
    """Expand "2-8". Anything else, a backward range too, is left for the check to judge."""
    match = _RANGE.fullmatch(value) if isinstance(value, str) else None
    if not match or int(match[1]) > int(match[2]):
        return [value]
    return range(int(match[1]), int(match[2]) + 1)


def _knob_flags(assignments: Iterable[str]) -> dict[str, tuple[Value, ...]]:
    """Read each `--set [BACKEND.]KNOB=A,B`."""
    knobs: dict[str, tuple[Value, ...]] = {}
    for assignment in assignments:
        name, equals, values = assignment.partition("=")
        if not equals or not name.strip():
            raise UsageError(f"--set is {assignment!r}. Give KNOB=VALUE, or KNOB=A,B for several.")
        key = plain_key(name)
        knobs[key] = knobs.get(key, ()) + items(values, f"--set {name}")
    return knobs


def _pairs(text: str) -> dict[str, str]:
    pairs = {}
    for item in items(text, "--current"):
        key, equals, value = str(item).partition("=")
        if not equals:
            raise UsageError(
                f"--current is {text!r}. Give KEY=VALUE pairs, as in workers=8,amp=fp16."
            )
        pairs[key] = value
    return pairs


def _read_toml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UsageError(f"the config file {path} does not exist. Check the path.")
    try:
        document = tomllib.loads(read_user_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = "Put text in quotes, and a Windows path in single quotes."
        raise UsageError(f"{path} is not valid TOML: {error}. {hint}") from None
    values = {plain_key(key): value for key, value in document.items()}
    if len(values) < len(document):
        raise UsageError(f"{path} spells one key in two ways. Keep one of them.")
    return values


def _data_paths(given: Any, file: Path) -> tuple[str, ...]:
    paths = given if isinstance(given, list) else [given]
    if not all(isinstance(path, str) and path for path in paths):
        raise UsageError(f"data in {file} is {given!r}. Give a path in quotes, or a list of them.")
    return tuple(paths)
