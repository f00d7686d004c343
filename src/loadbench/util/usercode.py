"""Load a function that the user names as `FILE.py:FUNCTION` or `module:function`."""

import importlib.util
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from loadbench.util.errors import UsageError, unknown

_being_imported: ContextVar[str | None] = ContextVar("being_imported", default=None)


def being_imported() -> str | None:
    """Name the user's file or module, if the caller runs because `load_function` imports it."""
    return _being_imported.get()


def absolute(reference: str, base: Path = Path()) -> str:
    """Make the path in a reference absolute, so that the function is found from any folder."""
    place, _, name = reference.rpartition(":")
    if not place.endswith(".py"):
        return reference
    path = os.path.abspath(base / os.path.expanduser(place))
    return f"{path}:{name}"


def load_function(reference: str) -> Callable[[], Any]:
    """Import the user's file or module as a script would be, and return the function."""
    place, _, name = reference.rpartition(":")
    sys.argv = [place]  # For a script that parses its arguments when it is imported.
    token = _being_imported.set(place)
    try:
        if place.endswith(".py"):
            module = _import_file(Path(place))
        else:
            module = _import_module(place)
    finally:
        _being_imported.reset(token)
    function: Callable[[], Any] | None = getattr(module, name, None)
    if not callable(function):
        raise unknown(f"function in {place}:", name, _functions_defined_in(module))
    return function


def _functions_defined_in(module: ModuleType) -> list[str]:
    return [
        name
        for name, value in vars(module).items()
        if callable(value) and getattr(value, "__module__", "") == module.__name__
    ]


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"{path} does not exist. Give FILE.py:FUNCTION.")
    _put_first_on_path(str(path.parent))
    # Workers that are spawned, not forked, import the file by its own name.
    if _is_importable_by_name(path):
        return importlib.import_module(path.stem)
    spec = importlib.util.spec_from_file_location("loadbench_user_code", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module


def _is_importable_by_name(path: Path) -> bool:
    if "." in path.stem or path.stem == "__main__":
        return False
    spec = importlib.util.find_spec(path.stem)
    return spec is not None and spec.origin == str(path)


def _import_module(name: str) -> ModuleType:
    _put_first_on_path(os.getcwd())
    is_dotted_name = name.replace(".", "").isidentifier()
    top_package = name.partition(".")[0]
    if not is_dotted_name or not importlib.util.find_spec(top_package):
        raise UsageError(f"there is no module {name!r}. Give FILE.py:FUNCTION or module:function.")
    return importlib.import_module(name)


def _put_first_on_path(folder: str) -> None:
    """Let a neighbour such as `datasets.py` win over an installed package, as for a script."""
    other_folders = [entry for entry in sys.path if entry != folder]
    sys.path[:] = [folder, *other_folders]
    importlib.invalidate_caches()
