"""Write the stored files of a release, with that release's code. README.md says how to run it."""

import json
import os
import re
import shutil
import sys
import sysconfig
import time
from pathlib import Path

import loadbench
from command import QUICK
from command import loadbench as run
from pictures import numbered_folder
from release.pinned import LOADERS, NEUTRAL_ROOT, labels_and_numbers, open_loader, write_json
from servers import serving


def write_data():
    numbered_folder(Path("pictures/train"), samples=12, classes=3)
    run("shard", "pictures", "shards", "--shards", 2)


def write_results():
    run("sweep", "--config", "configs/sweep.toml", "--out", "results/sweep")
    report = json.loads(run("report", "results/sweep", "--format", "json").stdout)
    assert report["recommendations"], "the sweep was too noisy. Run this on a quiet machine."
    shutil.copy("results/sweep/best.toml", "configs")
    run(
        *("sweep", "pictures", "--backend", "outside", "--set", "mode=work,fail", *QUICK),
        *("--workers", 0, "--emulate", 200, "--exhaustive", "--out", "results/failed"),
        env={"PYTHONPATH": os.pathsep.join([os.path.abspath("plugin"), *sys.path])},
    )
    run("scale", "--nproc", 2, "--config", "configs/scale.toml", "--out", "results/scale")
    run("run", "--config", "configs/factory.toml", "--out", "results/factory")
    done = run("run", "--config", "configs/shards.toml", "--out", "results/run", "--json")
    write_json(Path("printed/run.json"), json.loads(done.stdout))


def write_remote_results():
    with serving(Path("shards").resolve(), delay_s=0.02, bytes_per_s=2e6) as site:
        run(
            *("sweep", site.url, "--backend", "turbo", "--data-format", "webdataset"),
            *("--workers", 1, "--image-size", 32, "--seconds", 0.2, "--repeats", 1),
            *("--emulate", 5000, "--out", "results/remote"),
        )


def write_watch():
    loader = loadbench.create_loader("pictures", backend="imagefolder", batch_size=2, workers=0)
    watched = loadbench.watch(loader, quiet=True)
    for _ in range(3):
        for _ in watched:
            time.sleep(0.005)
    watched.save("results/watch")
    write_json(Path("printed/figures.json"), watched.figures())


def write_checks():
    done = run("doctor", "pictures", "--json")
    write_json(Path("printed/doctor.json"), json.loads(done.stdout))
    done = run("verify", "pictures", "--backend", "turbo", "--image-size", 32, "--json")
    write_json(Path("printed/verify.json"), json.loads(done.stdout))


def write_states():
    states = {}
    for backend, form in LOADERS:
        with open_loader(Path.cwd(), backend, form) as loader:
            loader.set_epoch(3)
            batches = iter(loader)
            next(batches)
            next(batches)
            state = loader.state_dict()
            following = [labels_and_numbers(batch) for batch in batches]
        states[f"{backend}-{form}"] = {"state": state, "following": following}
    write_json(Path("loader-states.json"), states)


def remove_this_machine(work):
    """Replace its name, and its paths in tracebacks."""
    neutral = {
        sysconfig.get_path("purelib"): "/site-packages",
        str(Path(loadbench.__file__).parents[1]): "/site-packages",
        sysconfig.get_path("stdlib"): "/python",
    }
    for path in [*work.glob("results/*/*.json"), *work.glob("printed/*.json")]:
        text = path.read_text()
        for local, replacement in neutral.items():
            text = text.replace(local, replacement)
        path.write_text(re.sub(r'"(hostname|host|node)":"[^"]*"', r'"\1":"host"', text))


def write_reports():
    for folder in Path("results").iterdir():
        for beside in folder.iterdir():
            if beside.name != "results.json":
                beside.unlink()
        done = run("report", folder, "--format", "json")
        write_json(folder / "report.json", json.loads(done.stdout))
    done = run("report", "results/sweep", "--format", "json", "--what-if", "h100", "--gpus", 8)
    write_json(Path("printed/what-if.json"), {"what_if": json.loads(done.stdout)["what_if"]})
    for first, second in [("sweep", "sweep"), ("run", "remote")]:
        done = run("compare", f"results/{first}", f"results/{second}", "--format", "json")
        write_json(Path(f"printed/compare-{first}-{second}.json"), json.loads(done.stdout))
    for name in ("sweep", "failed"):
        run("report", f"results/{name}", "--output", f"printed/{name}.csv")


def main(target):
    work = Path(NEUTRAL_ROOT)
    shutil.copytree(target, work)
    os.chdir(work)
    os.environ["LOADBENCH_CACHE"] = str(work / "cache")
    write_data()
    write_results()
    write_remote_results()
    write_watch()
    write_checks()
    write_states()
    remove_this_machine(work)
    write_reports()
    unwanted = shutil.ignore_patterns("cache", "scratch", "__pycache__")
    shutil.copytree(work, target, dirs_exist_ok=True, ignore=unwanted)
    shutil.rmtree(work)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
