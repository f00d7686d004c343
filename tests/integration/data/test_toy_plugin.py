"""Another package adds a data format and a backend, with no change to loadbench."""

import base64
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import toy_plugin
from command import QUICK, loadbench
from pictures import encode, numbered

CLASSES = ["ant", "bee", "cow"]
NUMBERS = {"train": range(24), "validation": range(24, 31)}

ENTRY_POINTS = """
[loadbench.formats]
toy = toy_plugin:ToyFormat
[loadbench.backends]
toyloader = toy_plugin:ToyBackend
"""

# Prints the classes, and for each sample its painted number, its painted label and its label.
LOAD = """
import json, sys, torch
from loadbench import create_loader
from loadbench.backend import MEAN, STD
from pictures import identify

mean = torch.tensor(MEAN).view(3, 1, 1)
std = torch.tensor(STD).view(3, 1, 1)
result = {}
for split in ("train", "validation"):
    settings = {"backend": "toyloader", "batch_size": 4, "image_size": 8, "train": split == "train"}
    with create_loader(sys.argv[1], **settings) as loader:
        result["classes"] = loader.classes
        result[split] = []
        for images, labels in loader:
            for painted, label in zip(identify(255 * (images * std + mean)), labels.tolist()):
                result[split].append([*painted, label])
print(json.dumps(result))
"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Register the plug-in as a wheel would, in a folder on PYTHONPATH."""
    site = tmp_path_factory.mktemp("site")
    info = site / "toy-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    folders = [str(site), str(Path(toy_plugin.__file__).parent), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


@pytest.fixture(scope="module")
def toy_data(tmp_path_factory):
    root = tmp_path_factory.mktemp("toy")
    for split, numbers in NUMBERS.items():
        samples = []
        for number in numbers:
            image = encode(numbered(number, number % 3), "PNG")
            samples.append({"label": number % 3, "image": base64.b64encode(image).decode()})
        (root / f"{split}.toy").write_text(json.dumps({"classes": CLASSES, "samples": samples}))
    return root


def test_create_loader_gives_every_sample_with_its_label(environment, toy_data):
    done = subprocess.run(
        [sys.executable, "-c", LOAD, toy_data],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["classes"] == CLASSES
    for split, numbers in NUMBERS.items():
        assert sorted(result[split]) == [[number, number % 3, number % 3] for number in numbers]
    assert result["train"] != sorted(result["train"])


def test_run_chooses_the_backend_for_the_format_and_describes_the_data(
    environment, toy_data, tmp_path
):
    loadbench("run", toy_data, *QUICK, "--loader-only", "--out", tmp_path, env=environment)
    results = json.loads((tmp_path / "results.json").read_text())
    data = results["data"]
    assert data["sources"] == {"toy": str(toy_data)}
    assert (data["samples"], data["classes"], data["median_pixels"]) == (24, 3, 48 * 40)
    assert data["measured_bytes"] == (toy_data / "train.toy").stat().st_size
    assert results["records"]
    for record in results["records"]:
        pipeline = record["trial"]["setting"]["pipeline"]
        assert (pipeline["backend"], pipeline["format"]) == ("toyloader", "toy")
        assert record.get("failure") is None


def test_verify_says_that_it_cannot_check_the_format(environment, toy_data):
    done = loadbench("verify", toy_data, env=environment, status=1)
    assert "cannot write its test picture in the toy format" in done.stderr
