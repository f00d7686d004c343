"""Input past a limit gets one line, in a process that has little memory."""

import json
import os
import subprocess
import sys

import pytest

from command import HANG_S
from odd_pictures import with_scans
from pictures import bad_images, write
from simulation import World

pytestmark = pytest.mark.needs("linux")

# One process answers every case, as starting one costs more than all of them.
PROGRAM = """
import contextlib, io, json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (700 * 10**6,) * 2)
from loadbench.cli import main
answers = {}
for name, words in json.load(sys.stdin).items():
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        try:
            main(words)
        except SystemExit as stop:
            answers[name] = [stop.code, printed.getvalue()]
        except Exception as error:
            answers[name] = [None, repr(error)[:200]]
print(json.dumps(answers))
"""
DIGITS = "9" * 5000
CONFIGS = {
    "key of 3,000 parts": ("a." * 3000 + "a = 1", "more than 32 parts"),
    "quoted key parts": ("[" + "'a' . \"b\"." * 50_000 + "c]", "more than 32 parts"),
    "30,000 ranges": ("workers = [" + '"0-1024",' * 30_000 + "]", "more than 2,048 values"),
    "5,000 digits": (f"seed = {DIGITS}", "beyond the limit of 1e+20"),
    "hexadecimal digits": (f"version = 0x{DIGITS}", "version is beyond the limit"),
    "infinite time": ("seconds = inf", "seconds is beyond the limit"),
    "deep lists": ("workers = " + "[" * 100_000, "32 levels"),
    "deep tables": ("a = " + "{a.a.a.a = " * 100 + "1" + "}" * 100, "32 levels"),
    "long key": ("k" * 500_000 + " = 1", "unknown key"),
    "long path": (f"data = '{'x' * 500_000}'", "longer than 8,192"),
    "wide grid": (f"workers = '0-1024'\nbatch_size = {list(range(1, 999))}", "combinations"),
}
FLAGS = {
    "--seed": (DIGITS, "a whole number from 0"),
    "--workers": ("0-1024," * 30_000, "more than 2,048 values"),
    "--emulate": ("1e308", "cannot be emulated"),
    "--budget": (DIGITS, "such as 90s"),
    "--current": (f"workers={DIGITS}", "a whole number from 0"),
}
RESULTS = {
    "deep JSON": (lambda text: "[" * 100_000, "32 levels"),
    "many lists": (lambda text: "[" + "[]," * 10**6, "lists and objects"),
    "many values": (lambda text: "[" + "0," * 5 * 10**6, "4,000,000 values"),
    "stored digits": (lambda text: text.replace('"seed": 0', f'"seed": {DIGITS}'), "1e+20"),
    "huge float": (lambda text: text.replace('"cores": 2.0', '"cores": 1e308'), "machine.cores"),
    "float as text": (lambda text: text.replace('"cores": 2.0', '"cores": "1e308"'), "1e+20"),
    "tiny float": (lambda text: text.replace('"cores": 2.0', '"cores": 1e-320'), "nearer to zero"),
    "stored grid": (
        lambda text: text.replace('"workers": [', '"workers": [' + "1," * 30_000),
        "250,000 settings",
    ),
    "deep config": (
        lambda text: text.replace(
            '"config": {}', '"config": ' + '{"current":' * 99 + "{}" + "}" * 99
        ),
        "32 levels",
    ),
    "odd config": (
        lambda text: text.replace('"config": {}', '"config": {"workers": 5}'),
        "config.workers",
    ),
}
FILES = {"6 GB": "is larger than", "pipe": "not a regular file", "device": "not a regular file"}
IMAGES = {
    "50,000 scans": (with_scans(50_000, side=3000), "a.jpg is over the limit of 100 scans"),
    "a gigapixel": (bad_images()["vast.jpg"][0], "a.jpg is over the limit of 170 megapixels"),
}
EXPECTED = {name: message for name, (_, message) in (CONFIGS | FLAGS | RESULTS).items()}
EXPECTED |= {f"{name} as {kind}": FILES[name] for name in FILES for kind in ("config", "results")}


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    root = tmp_path_factory.mktemp("limits")
    commands = {flag: ["sweep", flag, value] for flag, (value, _) in FLAGS.items()}
    for name, (text, _) in CONFIGS.items():
        (root / name).write_text(text)
        commands[name] = ["sweep", "--config", name]
    sound = json.dumps(World(cores=2).sweep().model_dump())
    for name, (damage, _) in RESULTS.items():
        (root / name).write_text(damage(sound))
        commands[name] = ["report", name]
    for name, (data, _) in IMAGES.items():
        write(root / name / "cat/a.jpg", data)
        commands[name] = ["shard", name, "--strict"]
    with (root / "6 GB").open("wb") as sparse:
        sparse.truncate(6 * 10**9)
    os.mkfifo(root / "pipe")
    (root / "device").symlink_to("/dev/zero")
    for name in FILES:
        commands[f"{name} as config"] = ["sweep", "--config", name]
        commands[f"{name} as results"] = ["report", name]
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        input=json.dumps(commands),
        capture_output=True,
        text=True,
        cwd=root,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # Each thread reserves memory.
        timeout=HANG_S,
    )
    (root / "6 GB").unlink()
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", EXPECTED)
def test_it_is_refused_in_one_short_line(answers, name):
    status, error = answers[name]
    assert EXPECTED[name] in error
    assert status in (1, 2)
    assert error.count("\n") == 1
    assert len(error) < 300


@pytest.mark.parametrize("name", IMAGES)
def test_an_image_past_a_limit_is_named(answers, name):
    status, error = answers[name]
    _, message = IMAGES[name]
    assert message in error.splitlines()[-1]
    assert status == 1
