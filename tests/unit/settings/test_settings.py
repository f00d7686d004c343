import shlex
from pathlib import Path

import pytest

from loadbench.cli.settings import gather
from loadbench.cli.sweep import sweep
from loadbench.planning.pipelines import Choices
from loadbench.settings.file import command_line, read_config
from loadbench.util.errors import UsageError

TEXT = """\
data = "images"
Batch-Size = 32
workers = "0-2, 8"

amp = ["OFF", "fp16"]
channels_last = [false, true]
budget = "5m"
[tfds]
antialias = [true, false]
"""


def from_flags(line):
    given = sweep.make_context("sweep", shlex.split(line)).params
    return gather(
        "sweep",
        **{
            k: v
            for k, v in given.items()
            if k not in ("out", "overwrite", "trace", "resume", "nproc")
        },
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "a.toml").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_config(tmp_path / "a.toml") == {
        "data": [str(tmp_path / "images")],
        "batch_size": [32],
        "workers": [0, 1, 2, 8],
        "amp": ["off", "fp16"],
        "channels_last": [False, True],
        "budget": 300,
        "set": {"tfds.antialias": ["on", "off"]},
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("wokers = 2", "Did you mean 'workers'"),
        ("workers = []", "is empty"),
        ("workers = 1.5", "whole number"),
        ("seed = [1, 2]", "one value"),
        ("version = 2", "Upgrade"),
        ("data = 3", "path in quotes"),
        ("batch-size = 1\nbatch_size = 2", "two ways"),
        ("amp = fp16", "not valid TOML"),
    ],
)
def test_a_wrong_file_names_the_cause(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_config(tmp_path / "a.toml")


def test_flags_win_over_the_file_and_the_printed_command_asks_for_the_same(tmp_path):
    (tmp_path / "it's.toml").write_text(TEXT)
    config = from_flags(
        shlex.join(
            [
                "--config",
                str(tmp_path / "it's.toml"),
                "--workers",
                "4",
                "--compile",
                "--current",
                "workers=3,decoder=torchvision",
            ]
        )
    )
    assert (config["workers"], config["compile"], config["batch_size"]) == ([4], [True], [32])
    assert from_flags(command_line("sweep", config).removeprefix("loadbench sweep")) == config


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[3].glob("configs/*.toml")), ids=lambda p: p.name
)
def test_the_examples_choose_pipelines(path):
    assert Choices(read_config(path), True, {"folder", "webdataset", "tfds"}, {"folder"}).pipelines
