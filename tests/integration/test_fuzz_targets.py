"""CI does not fuzz, so this keeps the targets in step with the code that they call."""

import runpy
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TARGETS = runpy.run_path(str(ROOT / "fuzz/targets.py"))["TARGETS"]
NATIVE = [name for name, target in TARGETS.items() if hasattr(target, "sources")]
MARKS = dict.fromkeys(["pages", "snappy"], pytest.mark.needs("huggingface"))
IN_PYTHON = [
    pytest.param(name, marks=MARKS.get(name, ())) for name in TARGETS if name not in NATIVE
]


@pytest.mark.parametrize("name", IN_PYTHON)
def test_the_seeds_pass_their_check(name, tmp_path):
    seeds = list(TARGETS[name].seeds())
    assert seeds
    for seed in seeds:
        TARGETS[name].check(seed, tmp_path)


@pytest.mark.needs("linux", "turbo-extension")
@pytest.mark.parametrize("name", NATIVE)
def test_a_c_target_compiles_and_links(name, tmp_path):
    sources = [ROOT / source for source in TARGETS[name].sources]
    includes = {f"-I{source.parent}" for source in sources}
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", "-Wl,--no-undefined", *includes]
    command = ["cc", *flags, *sources, "-ljpeg", "-lm", "-o", tmp_path / "target.so"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
