import pytest

from command import loadbench
from loadbench.cli import COMMANDS


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("swep", "Did you mean 'sweep'?"),
        ("sweep nowhere", "nowhere does not exist"),
        ("sweep empty", "empty is empty"),
        ("sweep --backend tdfs", "Did you mean 'tfds'?"),
        ("sweep --workers 1,two", "--workers is 'two'"),
        ("sweep --workers=-1", "--workers is '-1'"),
        ("sweep --workers 8-2", "--workers is '8-2'"),
        ("sweep --batch-size 0", "--batch-size is '0'"),
        ("sweep --amp fp8", "Choose from: off, fp16, bf16"),
        ("sweep --augment randagument", "Did you mean 'randaugment'?"),
        ("sweep --data-format webdatset", "Did you mean 'webdataset'?"),
        ("sweep --pin-memory maybe", "Give on or off"),
        ("sweep --budget soon", "such as 90s"),
        ("sweep --seconds nan", "--seconds is 'nan'"),
        ("sweep --emulate 100 --loader-only", "Use one"),
        ("sweep DATA --set decoder", "Give KNOB=VALUE"),
        ("sweep DATA --set decodr=pillow", "Did you mean 'decoder'?"),
        ("sweep DATA --set tfds.antialias=2", "Give on or off"),
        ("sweep --config none.toml", "none.toml does not exist"),
        ("sweep --resume", "does not exist"),
        ("run --workers 1,2", "this command measures one"),
        ("scale", "add --nproc 2"),
        ("scale --link-speed 10", "with its unit"),
        ("manifest slurm --layout gpu", "Slurm has no pods"),
        ("manifest trainjob --name My_Job", "lower-case"),
        ("report empty", "has no results.json"),
        ("report empty --gpus 8", "go with --what-if"),
        ("shard empty", "empty is empty"),
        ("shard DATA --quality 101", "--quality is '101'. Give a whole number from 1 to 100"),
        ("shard --verify empty", "has no loadbench-manifest.json"),
        ("setup pillow", "Did you mean 'pillow-simd'?"),
    ],
)
def test_wrong_usage_gets_one_clear_line(cli, folder, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    out, err = cli(*(folder if word == "DATA" else word for word in words.split()), status=2)
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
    assert [path.name for path in tmp_path.iterdir()] == ["empty"]


def test_a_knob_that_cannot_run_is_an_error_when_asked_for(cli, folder):
    _, err = cli("run", folder, "--set", "decoder=pillow-simd", status=1)
    assert "loadbench setup pillow-simd" in err or "x86 only" in err


def test_help_loads_nothing_heavy():
    done = loadbench("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "tensorflow", "numpy", "pydantic", "rich"}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_shows_an_example(cli, command):
    out, _ = cli(command, "--help")
    assert f"loadbench {command} " in out.partition("Example")[2]


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("sw", "plain,sweep"),
        ("sweep --backend dali,tu", "plain,dali,turbo"),
        ("run --amp b", "plain,bf16"),
        ("sweep imag", "file,imag"),
        ("shard imag", "file,imag"),
    ],
)
def test_the_shell_completes(cli, monkeypatch, typed, offered):
    monkeypatch.setenv("_LOADBENCH_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", f"loadbench {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    assert cli()[0].split() == [offered]
