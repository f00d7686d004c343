"""Read settings from a TOML file, and write them as one or as a command."""

import json
import math
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loadbench.settings.config import (
    BY_KEY,
    OPTIONS,
    Config,
    checked,
    current_settings,
    parse_speed,
    plain_key,
    split_items,
)
from loadbench.util.errors import UsageError, unknown
from loadbench.util.files import read_user_text
from loadbench.util.formatting import switch
from loadbench.util.redact import is_url
from loadbench.util.usercode import absolute

CONFIG_VERSION = 1


def read_config(path: Path) -> Config:
    """A TOML file. Keys are the flags' names; a table holds a backend's knobs."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    if not path.is_file():
        raise UsageError(f"the config file {path} does not exist. Check the path.")
    try:
        stored = tomllib.loads(read_user_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = "Put text in quotes, and a Windows path in single quotes."
        raise UsageError(f"{path} is not valid TOML: {error}. {hint}") from None
    values = {plain_key(key): value for key, value in stored.items()}
    if len(values) < len(stored):
        raise UsageError(f"{path} spells one key in two ways. Keep one of them.")
    if str(version := values.pop("version", CONFIG_VERSION)) != str(CONFIG_VERSION):
        raise UsageError(
            f"{path} has version {version!r}, and this loadbench reads {CONFIG_VERSION}. "
            "Upgrade loadbench."
        )
    tables = {key: values.pop(key) for key in list(values) if isinstance(values[key], dict)}
    data, current = values.pop("data", []), tables.pop("current", None)
    for key in values.keys() - BY_KEY.keys():
        raise UsageError(f"{path}: {unknown('key', key, ['data', 'version', *BY_KEY])}")
    config = checked(values, lambda option: f"{option.key} in {path}")
    paths = data if isinstance(data, list) else [data]
    if not all(isinstance(each, str) and each for each in paths):
        raise UsageError(f"data in {path} is {data!r}. Give a path in quotes, or a list of them.")
    if paths:
        config["data"] = [
            each if is_url(each) else str(path.parent / Path(each).expanduser()) for each in paths
        ]
    if current:
        config["current"] = current_settings(
            {plain_key(key): value for key, value in current.items()}
        )
    for key in {"factory", "model"} & config.keys():
        config[key] = absolute(config[key], path.parent)
    if "scratch" in config:
        config["scratch"] = str(path.parent / Path(config["scratch"]).expanduser())
    knobs = {
        f"{backend}.{plain_key(knob)}": split_items(value, f"{backend}.{knob} in {path}")
        for backend, table in tables.items()
        for knob, value in table.items()
    }
    return config | ({"set": knobs} if knobs else {})


def command_line(command: str, config: Mapping[str, Any]) -> str:
    """The shell command that asks for `config`."""
    return shlex.join(["loadbench", command, *command_words(config)])


def command_words(config: Mapping[str, Any]) -> list[str]:
    """The arguments and flags that ask for `config`."""
    words = list(config.get("data", ()))
    for option in (option for option in OPTIONS if option.key in config):
        value = config[option.key]
        if option.is_flag:
            words += [option.flag] if value else []
        else:
            unit = "B/s" if option.parse is parse_speed else ""
            words += [option.flag, ",".join(map(_typed, value if option.axis else [value])) + unit]
    for knob, values in config.get("set", {}).items():
        words += ["--set", f"{knob}={','.join(map(_typed, values))}"]
    if current := dict(config.get("current", {})):
        pairs = {**current.pop("set", {}), **current}
        words += [
            "--current",
            ",".join(f"{key}={_typed(value)}" for key, (value,) in pairs.items()),
        ]
    return words


def toml_text(config: Mapping[str, Any]) -> str:
    """The file that asks for one setting."""
    values = {key: v[0] if isinstance(v, list) and len(v) == 1 else v for key, v in config.items()}
    knobs = {knob: value for knob, (value,) in values.pop("set", {}).items()}
    tables = {values.get("backend", "factory"): knobs} if knobs else {}
    # JSON's spelling of these values is TOML's too.
    lines = [
        f"{key} = {json.dumps(v, ensure_ascii=False)}"
        for key, v in {"version": CONFIG_VERSION, **values}.items()
    ]
    for name, table in tables.items():
        lines += [
            "",
            f"[{name}]",
            *(f"{knob} = {json.dumps(value)}" for knob, value in table.items()),
        ]
    return "\n".join(lines)


def _typed(value: Any) -> str:
    return switch(int(value) if isinstance(value, float) and value == math.floor(value) else value)
