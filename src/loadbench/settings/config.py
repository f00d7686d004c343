"""What the user can ask for. One table defines each setting's flag, config key and checks."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from loadbench.util.errors import UsageError, unknown
from loadbench.util.formatting import switch
from loadbench.util.parsing import Duration, Speed, Switch

parse_duration_s, parse_speed, parse_switch = Duration(), Speed(), Switch()

MAX_WORKERS = 1024
TIMEOUT_S = 120.0

Config = dict[str, Any]
"""Checked values by key, for the settings that were given. An axis has a list. The key "set" has
a list for each "backend.knob" or "knob"."""
Parse = Callable[[str, str], Any]


def whole(least: int, most: int) -> Parse:
    def parse(text: str, label: str) -> int:
        if not re.fullmatch(r"[0-9]{1,12}", text) or not least <= int(text) <= most:
            raise UsageError(f"{label} is {text!r}. Give a whole number from {least} to {most:,}.")
        return int(text)

    return parse


def _one_of(*choices: str, **aliases: str) -> Parse:
    def parse(text: str, label: str) -> str:
        if (name := aliases.get(text.lower(), text.lower())) not in choices:
            raise unknown(f"{label} value", text, choices)
        return name

    return parse


def _text(text: str, label: str) -> str:
    if not text:
        raise UsageError(f"{label} is empty. Give a value, or leave it out.")
    return text


def _name(text: str, label: str) -> str:
    return _text(text, label).lower()


def _function(text: str, label: str) -> str:
    if not re.fullmatch(r".+:\w+", text):
        raise UsageError(f"{label} is {text!r}. Give FILE.py:FUNCTION or module:function.")
    return text


def _model(text: str, label: str) -> str:
    return text if ":" in text else _name(text, label)


@dataclass(frozen=True)
class Option:
    key: str
    metavar: str
    parse: Parse
    help: str
    axis: bool = False
    """A sweep takes a list of its values."""
    only: str | None = None
    """The one command that takes it."""

    @property
    def flag(self) -> str:
        return "--" + self.key.replace("_", "-")

    @property
    def is_flag(self) -> bool:
        return not self.metavar


_AMP = _one_of(
    "off",
    "fp16",
    "bf16",
    on="fp16",
    true="fp16",
    false="off",
    fp32="off",
    float16="fp16",
    bfloat16="bf16",
)
OPTIONS = (
    Option(
        "backend",
        "NAME",
        _name,
        "imagefolder, webdataset, tfds, dali, turbo or synthetic.",
        axis=True,
    ),
    Option("workers", "N", whole(0, MAX_WORKERS), "Loading processes or threads.", axis=True),
    Option("pin_memory", "on|off", parse_switch, "Copy from pinned memory.", axis=True),
    Option("channels_last", "on|off", parse_switch, "Train in NHWC layout.", axis=True),
    Option("amp", "off|fp16|bf16", _AMP, "Mixed precision.", axis=True),
    Option(
        "batch_size",
        "N",
        whole(1, 65536),
        "Images in a step, on each rank.  [default: 64; 8 on the CPU]",
        axis=True,
    ),
    Option("compile", "on|off", parse_switch, "Use torch.compile.  [default: off]", axis=True),
    Option(
        "normalize",
        "workers|device",
        _one_of("workers", "device"),
        "Hand over float32, or uint8 for the device to normalise.",
        axis=True,
    ),
    Option(
        "data_format",
        "FORMAT",
        _one_of("folder", "webdataset", "tfds"),
        "For a backend that reads several: folder, webdataset or tfds.",
        axis=True,
    ),
    Option(
        "factory",
        "FILE.py:FUNCTION",
        _function,
        "In place of DATA: a function that returns your own Dataset or DataLoader.",
    ),
    Option(
        "augment",
        "RECIPE",
        _one_of("basic", "randaugment", "trivialaugment"),
        "basic, randaugment or trivialaugment.  [default: basic]",
    ),
    Option(
        "model",
        "NAME",
        _model,
        "A torchvision classifier, timm:NAME or FILE.py:FUNCTION.  [default: resnet50]",
    ),
    Option("image_size", "PIXELS", whole(1, 4096), "The side of the crop.  [default: 224]"),
    Option(
        "device",
        "cuda|cpu|mps",
        _one_of("cuda", "cpu", "mps", gpu="cuda"),
        "Where the model trains.  [default: the GPU, or an emulated V100 without one]",
    ),
    Option(
        "emulate",
        "GPU|RATE|RESULTS",
        _text,
        "Stand in for the model: a GPU's name, images/s, or a real GPU's results.",
    ),
    Option("loader_only", "", parse_switch, "Measure the loader with no model."),
    Option(
        "cache",
        "cold|warm",
        _one_of("cold", "warm"),
        "Read from storage or from RAM.  [default: cold if the dataset exceeds RAM]",
    ),
    Option("seconds", "TIME", parse_duration_s, "The timed window of a trial.  [default: 2]"),
    Option(
        "repeats", "N", whole(1, 1000), "Trials of each finalist.  [default: 3, and more if noisy]"
    ),
    Option(
        "budget",
        "TIME",
        parse_duration_s,
        "Give the best answer found in this time, such as 5m.",
        only="sweep",
    ),
    Option("exhaustive", "", parse_switch, "Run the whole grid end to end.", only="sweep"),
    Option(
        "timeout",
        "TIME",
        parse_duration_s,
        "End a trial that makes no progress for this long.  [default: 2m]",
    ),
    Option("samples", "N", whole(1, 10**9), "The most images that trials read."),
    Option("scratch", "DIR", _text, "Where to convert the subset.  [default: the cache]"),
    Option("image_key", "FIELD", _text, "The image's field in shards.  [default: detected]"),
    Option("label_key", "FIELD", _text, "The label's field in shards.  [default: detected]"),
    Option(
        "link_speed",
        "SPEED",
        parse_speed,
        "The network's stated speed, such as 25Gbit or 1.1GB/s.",
        only="scale",
    ),
    Option(
        "skip_remedies",
        "",
        parse_switch,
        "Do not try bucket sizes, compression, accumulation and a larger batch.",
        only="scale",
    ),
    Option("split", "NAME", _name, "The split to check.  [default: train]", only="verify"),
    Option(
        "seed",
        "N",
        whole(0, 2**32 - 1),
        "Seed of the subset, the order and the crops.  [default: 0]",
    ),
)
BY_KEY = {option.key: option for option in OPTIONS}


def checked(given: Mapping[str, Any], label: Callable[[Option], str]) -> Config:
    """Check values that may be typed, as in TOML, or text, as in flags."""
    config: Config = {}
    for key, value in given.items():
        option = BY_KEY[key]
        if option.axis:
            texts = split_items(value, label(option), ranges=key == "workers")
            config[key] = list(dict.fromkeys(option.parse(text, label(option)) for text in texts))
        elif isinstance(value, list | dict):
            raise UsageError(f"{label(option)} takes one value, not a list or a table.")
        else:
            config[key] = option.parse(switch(value).strip(), label(option))
    return config


def split_items(value: Any, label: str, ranges: bool = False) -> list[str]:
    values = value if isinstance(value, list | tuple) else [value]
    texts = [part.strip() for each in values for part in switch(each).split(",") if part.strip()]
    if not texts:
        raise UsageError(f"{label} is empty. Give a value, or leave it out.")
    items = []
    for text in texts:
        span = re.fullmatch(r"([0-9]{1,4}) ?(?:-|\.\.) ?([0-9]{1,4})", text) if ranges else None
        items += list(map(str, range(int(span[1]), int(span[2]) + 1))) or [text] if span else [text]
    return items


def knob_values(assignments: tuple[str, ...]) -> dict[str, list[str]]:
    """From `--set [BACKEND.]KNOB=A,B`."""
    knobs: dict[str, list[str]] = {}
    for assignment in assignments:
        name, equals, values = assignment.partition("=")
        if not equals or not name.strip():
            raise UsageError(
                f"--set is {assignment!r}. Give KNOB=VALUE, as in decoder=torchvision."
            )
        knobs.setdefault(plain_key(name), []).extend(split_items(values, f"--set {name}"))
    return knobs


def current_settings(given: Mapping[str, Any] | str) -> Config:
    """The user's settings today, from a table or from "workers=8,amp=fp16". The rest is stock."""
    if isinstance(given, str):
        pairs = [item.partition("=") for item in split_items(given, "--current")]
        if not all(equals for _, equals, _ in pairs):
            raise UsageError(
                f"--current is {given!r}. Give KEY=VALUE pairs, as in workers=8,amp=fp16."
            )
        given = {plain_key(key): value for key, _, value in pairs}
    axes = {key: value for key, value in given.items() if key in BY_KEY and BY_KEY[key].axis}
    config = checked(axes, lambda option: f"the current {option.key}")
    knobs = {
        key: split_items(value, f"the current {key}")
        for key, value in given.items()
        if key not in axes
    }
    for key in (key for key, values in (config | knobs).items() if len(values) > 1):
        raise UsageError(f"the current {key} has several values. Give the one that you use today.")
    return config | ({"set": knobs} if knobs else {})


def plain_key(name: str) -> str:
    return name.strip().lower().replace("-", "_")
