"""Moved."""

from pathlib import Path
from typing import Any

from loadbench.settings.reading import from_file
from loadbench.settings.writing import command_line as command_line  # MOVED
from loadbench.settings.writing import command_words as command_words  # MOVED
from loadbench.settings.writing import toml_text as toml_text  # MOVED


def read_config(path: Path) -> dict[str, Any]:  # MOVED
    return from_file(path).stored()
