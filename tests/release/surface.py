"""Describe the public names, flags and JSON keys. As a script, write a release's surface.json."""

import dataclasses
import inspect
import json
import re
import sys
import typing
from collections.abc import Mapping
from pathlib import Path

import loadbench
import loadbench.backend
from command import loadbench as run
from release.pinned import differences, read_json

# Users are handed these, and never construct them.
HANDED_OUT = {"Loader", "Watched"}
NEED_TORCH = {"loadbench.Loader", "loadbench.create_loader"}
PROTOCOL_METHODS = {"__bool__", "__enter__", "__exit__", "__getattr__", "__iter__", "__len__"}
# Tables whose keys depend on the machine, the data or a backend.
OPEN_TABLES = {"details", "environment", "left_out", "odd_examples", "stage_cpu_s", "versions"}


def public_names():
    names = ["Watched"]
    for module in (loadbench, loadbench.backend):
        names += [f"{module.__name__}.{name}" for name in module.__all__]
    names.remove("loadbench.__version__")
    return names


def look_up(name):
    if name == "Watched":
        return type(loadbench.watch([]))
    module_name, _, attribute = name.rpartition(".")
    return getattr(sys.modules[module_name], attribute)


def changes_to_name(name, released):
    """List what would break a program that was written against the released description."""
    now = describe_name(name)
    if "abstract" in released:  # A method may stop being abstract, but none may become so.
        now["abstract"] = sorted({*now["abstract"], *released["abstract"]})
    return differences(released, now) + newly_required(released, now)


def newly_required(released, now):
    """Parameters that a caller must now give, and did not have to."""
    found = []
    if "parameters" in released:
        for name, parameter in now.get("parameters", {}).items():
            if name not in released["parameters"] and "default" not in parameter:
                found.append(f"the new parameter {name} has no default")
    for name, member in released.get("members", {}).items():
        found += newly_required(member, now["members"].get(name, {}))
    return found


def describe_name(name):
    value = look_up(name)
    if inspect.isfunction(value):
        return {"parameters": describe_parameters(value)}
    if isinstance(value, int | float | tuple):
        return {"value": plain(value)}
    if typing.get_origin(value):  # An alias for annotations.
        return {}
    return describe_class(value)


def describe_class(cls):
    members = {}
    if dataclasses.is_dataclass(cls):
        members = {field.name: {} for field in dataclasses.fields(cls)}
    for name in [*inspect.get_annotations(cls), *dir(cls)]:
        members.setdefault(name, describe_member(cls, name))
    description = {
        "members": {name: members[name] for name in sorted(members) if is_public(cls, name)},
        "abstract": sorted(getattr(cls, "__abstractmethods__", ())),
        "is_exception": issubclass(cls, Exception),
    }
    if inspect.isfunction(cls.__init__) and cls.__name__ not in HANDED_OUT:
        parameters = describe_parameters(cls)
        if not any(name.startswith("_") for name in parameters):
            description["parameters"] = parameters
    return description


def is_public(cls, name):
    if issubclass(cls, Exception) and hasattr(Exception, name):
        return False
    return name in PROTOCOL_METHODS or not name.startswith("_")


def describe_member(cls, name):
    if not hasattr(cls, name):
        return {}
    value = getattr(cls, name)
    if inspect.isroutine(value) and not hasattr(value, "attrname"):  # Not a cached property.
        if name.startswith("_") or inspect.ismethoddescriptor(value):
            return {}
        return {"parameters": describe_parameters(value)}
    if isinstance(value, int | float | str | tuple | Mapping):
        return {"value": plain(value)}
    return {}


def describe_parameters(function):
    parameters = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        description = {}
        if parameter.kind != parameter.KEYWORD_ONLY:
            description["position"] = position
        if parameter.default is not parameter.empty:
            description["default"] = plain(parameter.default)
        parameters[parameter.name] = description
    return parameters


def plain(value):
    """The value as JSON holds it."""
    if isinstance(value, Mapping):
        return dict(value)
    if repr(value) == "<factory>":
        return {}
    return json.loads(json.dumps(value, default=repr))


def commands_in(help_text):
    listing = help_text.partition("Commands:")[2]
    return re.findall(r"^  (\w+)", listing, re.MULTILINE)


def flags_in(help_text):
    """Whether each flag takes a value, and the choices that the help lists for it."""
    flags = {}
    for names, value in re.findall(r"^  (-[-\w]+(?:, -[-\w]+)*)(?: (\S+))?", help_text, re.M):
        for name in names.split(", "):
            flags[name] = {"takes_value": bool(value), "choices": choices_in(value)}
    return flags


def choices_in(placeholder):
    if "|" not in placeholder or not placeholder.islower():
        return {}
    return dict.fromkeys(placeholder.strip("[]").split("|"), True)


def key_paths(value, path=""):
    """Every key in a JSON value, such as "records[].trial.kind"."""
    paths = set()
    if isinstance(value, list):
        for item in value:
            paths |= key_paths(item, f"{path}[]")
    elif isinstance(value, dict) and path.rpartition(".")[2] not in OPEN_TABLES:
        for key, item in value.items():
            inner = f"{path}.{key}".removeprefix(".")
            paths |= {inner} | key_paths(item, inner)
    return paths


def stored_key_paths(release):
    patterns = {
        "report": ["results/*/report.json", "printed/what-if.json"],
        "run": ["printed/run.json"],
        "compare": ["printed/compare-*.json"],
        "doctor": ["printed/doctor.json"],
        "verify": ["printed/verify.json"],
        "results": ["results/*/results.json"],
        "manifest": ["shards/loadbench-manifest.json"],
        "figures": ["printed/figures.json"],
    }
    found = {kind: set() for kind in [*patterns, "state"]}
    for kind, globs in patterns.items():
        for pattern in globs:
            for path in release.glob(pattern):
                found[kind] |= key_paths(read_json(path))
    for case in read_json(release / "loader-states.json").values():
        found["state"] |= key_paths(case["state"])
    return {kind: sorted(paths) for kind, paths in found.items()}


def main(release):
    top_help = run("--help").stdout
    flags = {"": flags_in(top_help)}
    for command in commands_in(top_help):
        flags[command] = flags_in(run(command, "--help").stdout)
    surface = {
        "names": {name: describe_name(name) for name in public_names()},
        "flags": flags,
        "keys": stored_key_paths(release),
    }
    (release / "surface.json").write_text(json.dumps(surface, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
