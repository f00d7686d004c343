"""Load a function that the user names as `FILE.py:FUNCTION` or `module:function`."""

import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from loadbench.util.errors import UsageError, unknown


def absolute(reference: str, base: Path = Path()) -> str:
    """The same function, named so that it is found from any folder."""
    place, _, name = reference.rpartition(":")
    return (
        f"{os.path.abspath(base / os.path.expanduser(place))}:{name}"
        if place.endswith(".py")
        else reference
    )


def load_function(reference: str) -> Callable[[], Any]:
    place, _, name = reference.rpartition(":")
    sys.argv = [place]  # For a script that parses its arguments when it is imported.
    module = _from_file(Path(place)) if place.endswith(".py") else _from_name(place)
    if not callable(function := getattr(module, name, None)):
        own = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", "") == module.__name__
        ]
        raise unknown(f"function in {place}:", name, own)
    return function  # type: ignore[no-any-return]


def _from_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"{path} does not exist. Give FILE.py:FUNCTION.")
    _look_first_in(str(path.parent))
    # Workers that are spawned, not forked, import the file by its own name.
    plain = "." not in path.stem and path.stem != "__main__"
    if plain and (found := importlib.util.find_spec(path.stem)) and found.origin == str(path):
        return importlib.import_module(path.stem)
    spec = importlib.util.spec_from_file_location("loadbench_user_code", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _look_first_in(folder: str) -> None:
    """As for a script, a neighbour such as `datasets.py` wins over an installed package."""
    sys.path[:] = [folder, *(each for each in sys.path if each != folder)]
    importlib.invalidate_caches()


def _from_name(name: str) -> ModuleType:
    _look_first_in(os.getcwd())
    if not name.replace(".", "").isidentifier() or not importlib.util.find_spec(
        name.partition(".")[0]
    ):
        raise UsageError(f"there is no module {name!r}. Give FILE.py:FUNCTION or module:function.")
    return importlib.import_module(name)
