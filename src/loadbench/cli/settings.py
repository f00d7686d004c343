"""The flags that `sweep` and `run` share."""

import os
from collections.abc import Callable
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from loadbench.cli.types import number, paths, words
from loadbench.settings.config import (
    OPTIONS,
    Config,
    Option,
    checked,
    current_settings,
    knob_values,
)
from loadbench.settings.file import read_config
from loadbench.train.rates import names_results
from loadbench.util.errors import UsageError
from loadbench.util.redact import is_url
from loadbench.util.usercode import absolute

Command = Callable[..., Any]


def some_flags(*keys: str, knobs: bool = True) -> Callable[[Command], Command]:
    """DATA, these settings, and the backends' knobs."""
    flags = [click.argument("data", nargs=-1, shell_complete=paths)]
    for option in (each for each in OPTIONS if each.key in keys):
        extra: dict[str, Any] = (
            {"is_flag": True, "default": None} if option.is_flag else {"metavar": option.metavar}
        )
        if option.metavar == "on|off":  # Bare, it means on.
            extra |= {"is_flag": False, "flag_value": "on"}
        extra["shell_complete"] = _completion(option)
        flags.append(click.option(option.flag, multiple=option.axis, help=option.help, **extra))
    knob_flag = click.option(
        "--set",
        "knobs",
        multiple=True,
        metavar="[BACKEND.]KNOB=VALUE",
        help="A backend's own knob.",
    )
    return _all_of(*flags, *[knob_flag] * knobs)


def settings_flags(command: str) -> Callable[[Command], Command]:
    path, default = (
        click.Path(path_type=Path),
        "  [default: loadbench-results/TIME]" * (command != "run"),
    )
    return _all_of(
        some_flags(*(option.key for option in OPTIONS if option.only in (None, command))),
        click.option(
            "--config",
            "config_file",
            type=path,
            metavar="FILE",
            help="A TOML file of these settings; flags win over it.",
        ),
        click.option(
            "--out", type=path, metavar="DIR", help=f"Where to save the results.{default}"
        ),
        click.option("--overwrite", is_flag=True, help="Replace the results that are in DIR."),
        click.option("--trace", is_flag=True, help="Also write trace.json there, for Perfetto."),
        click.option(
            "--nproc",
            **number(1, 1024),
            help="Start this many ranks on this machine, through torchrun.",
        ),
    )


def _completion(option: Option) -> Callable[..., Any] | None:
    if option.key == "backend":
        return words(lambda: import_module("loadbench.backend.registry").names())
    if "|" in option.metavar and option.metavar.islower():
        return words(lambda: option.metavar.split("|"))
    return paths if option.key in ("factory", "model", "emulate", "scratch") else None


def _all_of(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: reduce(lambda inner, outer: outer(inner), reversed(decorators), command)


def gather(
    command: str,
    data: tuple[str, ...],
    knobs: tuple[str, ...] = (),
    config_file: Path | None = None,
    current: str | None = None,
    **flags: Any,
) -> Config:
    config = read_config(config_file) if config_file else {}
    # One file may serve several commands.
    foreign = {o.key for o in OPTIONS if o.only not in (None, command)} | (
        {"current"} if command != "sweep" else set()
    )
    config = {key: value for key, value in config.items() if key not in foreign}
    given = {key: value for key, value in flags.items() if value not in (None, (), False)}
    config |= checked(given, lambda option: option.flag)
    if knobs:
        config["set"] = config.get("set", {}) | knob_values(knobs)
    if current is not None:
        config["current"] = current_settings(current)
    if data:
        config["data"] = list(data)
    # Absolute, so that a sweep can be resumed and repeated from any folder.
    if "data" in config:
        config["data"] = [_absolute(path) for path in config["data"]]
    config |= {key: absolute(config[key]) for key in ("factory", "model") if key in config}
    if "scratch" in config:
        config["scratch"] = _absolute(config["scratch"])
    if "emulate" in config and names_results(config["emulate"]):
        config["emulate"] = _absolute(config["emulate"])
    return config


def require_single_values(config: Config) -> None:
    axes = {
        option.flag: config[option.key]
        for option in OPTIONS
        if option.axis and option.key in config
    }
    for name, values in (axes | config.get("set", {})).items():
        if len(values) > 1:
            raise UsageError(
                f"{name} has {len(values)} values, and this command measures one. "
                "Use `sweep` to compare them."
            )


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path)) if path.strip() and not is_url(path) else path
