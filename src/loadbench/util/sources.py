"""Find the files that make up a function of the user's, without running any of them."""

import ast
import hashlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path


def digests(reference: str) -> dict[str, str]:
    """Digest the file that `FILE.py:FUNCTION` or `module:function` names, by its path.

    The files that it imports from the user's own folder count too, and those that they import.
    """
    place = reference.rpartition(":")[0]
    if place.endswith(".py"):
        return _with_imports([Path(place)], Path(place).parent)
    if not place.replace(".", "").isidentifier():
        return {}
    if files := _module_files(Path.cwd(), place):
        return _with_imports(files, Path.cwd())
    return {str(file): _digest(file.read_bytes()) for file in _installed_files(place)}


def _with_imports(files: list[Path], root: Path) -> dict[str, str]:
    found = {}
    while files:
        file = files.pop()
        if str(file) not in found and file.is_file():
            source = file.read_bytes()
            found[str(file)] = _digest(source)
            files += _imported_files(source, file, root)
    return found


def _imported_files(source: bytes, file: Path, root: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return  # The trial that imports it says what is wrong.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(root, alias.name)
        elif isinstance(node, ast.ImportFrom):
            folder = root
            if 0 < node.level <= len(file.parents):
                folder = file.parents[node.level - 1]
            for alias in node.names:  # Each may be a module, or only a name in one.
                yield from _module_files(folder, f"{node.module or ''}.{alias.name}")


def _module_files(folder: Path, module: str) -> list[Path]:
    """List the files below `folder` that importing a module runs: its own, and its packages'."""
    files = []
    for name in filter(None, module.split(".")):
        files += [folder / name / "__init__.py", folder / f"{name}.py"]
        folder /= name
    return [file for file in files if file.is_file()]


def _installed_files(module: str) -> list[Path]:
    try:
        spec = importlib.util.find_spec(module.partition(".")[0])  # This imports nothing.
    except (ImportError, ValueError):
        return []
    if not spec:
        return []
    places = spec.submodule_search_locations or [spec.origin or ""]
    return [file for place in places for file in _module_files(Path(place).parent, module)]


def _digest(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:16]
