"""What needs torch or a trial: old states, sweeps and backends go on, and output keeps its keys."""

import importlib.util
import json
import os
import re
import time

import pytest

import loadbench
from command import QUICK
from command import loadbench as run
from release.pinned import (
    LOADERS,
    differences,
    labels_and_numbers,
    open_loader,
    read_json,
    write_json,
)
from release.surface import NEED_TORCH, changes_to_name, key_paths

OPTIONAL_LIBRARIES = {"tfds": ("tensorflow_datasets", "tfds"), "dali": ("nvidia.dali", "dali")}
SETTINGS_OF_A_POINT = [
    *("backend", "format", "normalize", "options", "workers"),
    *("pin_memory", "batch_size", "amp", "channels_last", "compile"),
]


def lost_keys(released, now):
    """Leaves out the keys that depend on the settings that were given, and on the backend."""
    lost = key_paths(released) - key_paths(now)
    return {path for path in lost if not re.search(r"\b(config|flags|options)\.", path)}


def skip_unless_installed(backend):
    if backend not in OPTIONAL_LIBRARIES:
        return
    module, extra = OPTIONAL_LIBRARIES[backend]
    package = module.partition(".")[0]
    if not importlib.util.find_spec(package) or not importlib.util.find_spec(module):
        pytest.skip(f"needs {module}: pip install 'loadbench[{extra}]'")


def with_plugin(release):
    folders = [str(release / "plugin"), os.environ.get("PYTHONPATH", "")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


@pytest.mark.parametrize("name", sorted(NEED_TORCH))
def test_the_loader_keeps_its_signatures(release, name):
    assert changes_to_name(name, read_json(release / "surface.json")["names"][name]) == []


@pytest.mark.parametrize(("backend", "form"), LOADERS)
def test_state_resumes_with_the_same_batches(release, backend, form):
    skip_unless_installed(backend)
    released = read_json(release / "loader-states.json")[f"{backend}-{form}"]
    with open_loader(release, backend, form) as loader:
        loader.load_state_dict(released["state"])
        assert differences(released["state"], loader.state_dict()) == []
        assert [labels_and_numbers(batch) for batch in loader] == released["following"]


@pytest.mark.parametrize("form", ["webdataset", "tfds"])
def test_shards_give_every_picture_with_its_label(release, form):
    samples = []
    with open_loader(release, "turbo", form, train=False) as loader:
        assert loader.classes == ["class0", "class1", "class2"]
        for batch in map(labels_and_numbers, loader):
            samples += zip(batch["numbers"], batch["labels"], strict=True)
    assert sorted(samples) == [(number, number % 3) for number in range(12)]


def test_a_new_manifest_has_the_same_keys(release, cli):
    out = release / "new-shards"
    cli("shard", release / "pictures", out, "--shards", 2)
    released = read_json(release / "shards/loadbench-manifest.json")
    now = read_json(out / "loadbench-manifest.json")
    # The files are listed by name, and their names follow the folder's.
    assert lost_keys(list(released.pop("files").values()), list(now["files"].values())) == set()
    assert lost_keys(released, now) == set()


def test_watch_gives_the_same_keys(release):
    with open_loader(release, "turbo", "folder") as loader:
        watched = loadbench.watch(loader, quiet=True)
        for _ in watched:
            time.sleep(0.005)
        watched.save(release / "watched")
    assert lost_keys(read_json(release / "printed/figures.json"), watched.figures()) == set()
    released = read_json(release / "results/watch/results.json")
    assert lost_keys(released, read_json(release / "watched/results.json")) == set()


def test_doctor_prints_the_same_keys(release, cli):
    out, _ = cli("doctor", release / "pictures", "--json")
    assert lost_keys(read_json(release / "printed/doctor.json"), json.loads(out)) == set()


@pytest.fixture(scope="module")
def best_runs():
    """Each release's run of best.toml, kept so that two tests can share it."""
    return {}


@pytest.fixture
def best_run(release, best_runs):
    """What `run --config best.toml` printed, and the results that it saved."""
    created = read_json(release / "results/sweep/results.json")["created"]
    if created not in best_runs:
        flags = ("--seconds", 0.1, "--repeats", 1, "--json", "--out", release / "new")
        done = run("run", "--config", release / "configs/best.toml", *flags)
        best_runs[created] = json.loads(done.stdout), read_json(release / "new/results.json")
    return best_runs[created]


def test_best_toml_runs_the_best_setting(release, best_run):
    printed, _ = best_run
    best = read_json(release / "results/sweep/report.json")["best"]
    assert differences({key: best[key] for key in SETTINGS_OF_A_POINT}, printed) == []


def test_run_prints_and_saves_the_same_keys(release, best_run):
    printed, saved = best_run
    assert lost_keys(read_json(release / "printed/run.json"), printed) == set()
    assert lost_keys(read_json(release / "results/run/results.json"), saved) == set()


def test_an_interrupted_sweep_resumes_and_keeps_every_value(release, best_run, cli):
    _, saved = best_run
    path = release / "results/sweep/results.json"
    released = read_json(path)
    released["machine"] = saved["machine"]  # A sweep goes on only where it began.
    released["finished"] = False
    released["records"].pop()
    write_json(path, released)

    cli("sweep", "--resume", "--out", path.parent, "--budget", "0.1s")

    resumed = read_json(path)
    resumed["records"] = resumed["records"][: len(released["records"])]
    released["config"]["budget"] = 0.1
    released["plan"]["budget_s"] = 0.1
    for key in ("finished", "loadbench_version", "schema_version"):
        del released[key]
    assert differences(released, resumed) == []


def test_an_outside_backend_is_measured(release):
    flags = ("--backend", "outside", "--workers", 0, "--emulate", 200, *QUICK, "--json")
    done = run("run", release / "pictures", *flags, env=with_plugin(release))
    printed = json.loads(done.stdout)
    assert printed["status"] == "ok"
    assert printed["options"] == {"mode": "work"}
    assert printed["details"]["decoder"] == "outside"
    assert printed["images_per_s"] > 0


def test_an_outside_backend_verifies_and_the_keys_are_the_same(release):
    flags = ("--backend", "outside", "--image-size", 32, "--json")
    done = run("verify", release / "pictures", *flags, env=with_plugin(release))
    assert lost_keys(read_json(release / "printed/verify.json"), json.loads(done.stdout)) == set()
