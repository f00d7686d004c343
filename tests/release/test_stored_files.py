"""The files of every release still open, and still mean the same."""

import csv
import io
import json

import pytest

from release.pinned import WORDING, differences, read_json, write_json
from release.surface import key_paths

RESULTS = ["sweep", "remote", "failed", "watch", "scale", "run", "factory"]
# The parts of a report that repeat what the results file holds, word for word.
STORED_PARTS = ["command", "config", "job", "data", "storage", "machine"]
# A resumed sweep may change its time limits, and the config files give the others their defaults.
MAY_BE_LEFT_OUT = {
    "budget",
    "timeout",
    "augment",
    "compile",
    "exhaustive",
    "image_size",
    "model",
    "repeats",
}


def report_json(cli, folder, *flags):
    out, _ = cli("report", folder, "--format", "json", *flags)
    return json.loads(out)


@pytest.mark.parametrize("name", RESULTS)
def test_report_has_the_same_figures_verdicts_and_picks(release, cli, name):
    folder = release / "results" / name
    released = read_json(folder / "report.json")
    now = report_json(cli, folder)
    assert differences(released, now, WORDING) == []
    assert differences({part: released[part] for part in STORED_PARTS}, now) == []


def test_what_if_predicts_the_same(release, cli):
    now = report_json(cli, release / "results/sweep", "--what-if", "h100", "--gpus", 8)
    assert differences(read_json(release / "printed/what-if.json"), now, WORDING) == []


def test_reports_have_every_listed_key(release, cli):
    keys = key_paths(report_json(cli, release / "results/sweep", "--what-if", "h100"))
    for name in RESULTS:
        keys |= key_paths(report_json(cli, release / "results" / name))
    assert set(read_json(release / "surface.json")["keys"]["report"]) - keys == set()


def csv_rows(text):
    rows = list(csv.DictReader(io.StringIO(text)))
    for row in rows:
        del row["data"]  # It holds paths, which differ in the copy.
        for column, cell in row.items():
            if cell.replace(".", "", 1).isdigit():
                row[column] = float(cell)
    return rows


@pytest.mark.parametrize("name", ["sweep", "failed"])
def test_every_trial_has_the_same_row(release, cli, name):
    released = (release / "printed" / f"{name}.csv").read_text(encoding="utf-8")
    out, _ = cli("report", release / "results" / name, "--format", "csv")
    assert differences(csv_rows(released), csv_rows(out), WORDING) == []


@pytest.mark.parametrize("name", RESULTS)
def test_every_form_renders(release, cli, name):
    folder = release / "results" / name
    printed = {}
    for form in ("text", "md", "html", "csv", "trace"):
        printed[form], _ = cli("report", folder, "--format", form)
    assert "images/s" in printed["text"]
    assert "images/s" in printed["md"]
    assert "</html>" in printed["html"]
    assert len(csv_rows(printed["csv"])) == len(read_json(folder / "results.json")["records"])
    assert json.loads(printed["trace"])["traceEvents"]


@pytest.mark.parametrize(("first", "second"), [("sweep", "sweep"), ("run", "remote")])
def test_comparison_is_the_same(release, cli, first, second):
    results = release / "results"
    out, _ = cli("compare", results / first, results / second, "--format", "json")
    released = read_json(release / "printed" / f"compare-{first}-{second}.json")
    assert differences(released, json.loads(out), WORDING) == []


@pytest.mark.parametrize("name", RESULTS)
def test_results_pass_the_gate_against_themselves(release, cli, name):
    folder = release / "results" / name
    for form in ("text", "md"):
        out, _ = cli("compare", folder, folder, "--format", form, "--fail-if-slower", "5%")
        assert out.strip()


@pytest.mark.parametrize(
    ("config", "name"), [("sweep", "sweep"), ("shards", "run"), ("factory", "factory")]
)
def test_config_asks_for_what_it_did(release, cli, config, name):
    """`--resume` refuses settings other than the stored ones, and a finished sweep runs nothing."""
    path = release / "results/sweep/results.json"
    stored = read_json(path)
    stored["config"] = read_json(release / "results" / name / "results.json")["config"]
    write_json(path, stored)
    resume = ("sweep", "--resume", "--out", path.parent)
    resume += ("--config", release / "configs" / f"{config}.toml")
    cli(*resume)
    assert read_json(path) == stored

    # No key is passed over: without any one of them, the stored settings no longer match.
    keys = stored["config"].keys() - MAY_BE_LEFT_OUT
    if config == "factory":  # Its results also hold the settings of the user's DataLoader.
        keys = {"factory", "loader_only", "workers", "seconds"}
    for missing in keys:
        fewer = {key: value for key, value in stored["config"].items() if key != missing}
        write_json(path, stored | {"config": fewer})
        cli(*resume, status=2)


def test_shards_verify_until_one_is_damaged(release, cli):
    cli("shard", "--verify", release / "shards")
    shard = next(release.glob("shards/*.tar"))
    content = bytearray(shard.read_bytes())
    content[700] ^= 1
    shard.write_bytes(content)
    cli("shard", "--verify", release / "shards", status=1)
