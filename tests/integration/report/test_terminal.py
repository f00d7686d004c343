"""The report on a real terminal."""

import os
import pty
import subprocess

import pytest

from command import arguments
from loadbench.schema.results import save
from simulation import FP32, World


@pytest.mark.parametrize(("variables", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_a_terminal_gets_colour_unless_no_color_is_set(tmp_path, variables, coloured):
    save(World(ceilings={FP32: 100.0}).sweep(), tmp_path)
    environment = os.environ | {"TERM": "xterm"}
    environment.pop("NO_COLOR", None)
    environment |= variables
    screen, terminal = pty.openpty()
    with subprocess.Popen(arguments("report", tmp_path), stdout=terminal, env=environment) as child:
        start = os.read(screen, 200)
        child.kill()
    os.close(screen)
    os.close(terminal)
    assert (b"\x1b[" in start) == coloured
