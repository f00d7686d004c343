"""The documentation's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from loadbench import backend
from loading import load_split
from pictures import identify

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_exist(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def anchors(page):
    """Return the anchor that GitHub gives to each heading of a page."""
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_linked_headings_exist(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#([^)]+)\)", page.read_text()):
        assert anchor in anchors(page.parent / (file or page.name))


def test_every_name_for_backends_is_documented():
    page = (ROOT / "docs/writing-a-backend.md").read_text()
    table = page.partition("## What `loadbench.backend` exports")[2]
    assert set(re.findall(r"`(\w+)`", table)) == set(backend.__all__)


def test_the_example_backend_yields_every_sample(folder):
    names = {}
    exec(examples("writing-a-backend.md")[0], names)
    request = backend.Request(data=load_split(folder, "folder"), batch_size=8, image_size=16)
    batches = names["MyBackend"]().open(request).batches(0)
    assert sorted(number for images, _ in batches for number, _ in identify(images)) == list(
        range(48)
    )


def test_the_training_examples_run(folder):
    steps = []
    names = {
        "data": folder,
        "device": "cpu",
        "train_step": lambda images, labels: steps.append(images.shape),
    }
    for example in examples("training.md"):
        exec(example, names)
    assert steps == [(16, 3, 224, 224)] * 6
    assert names["state"]["epoch"] == 2


def test_the_watch_example_runs(tmp_path):
    logged = {}
    names = {
        "loader": [([0.0], [0])] * 3,
        "train_step": print,
        "log": logged.update,
        "folder": tmp_path,
    }
    exec(examples("your-pipeline.md")[1], names)
    assert logged["steps"] == 2
    assert (tmp_path / "results.json").exists()
