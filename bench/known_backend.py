"""Backends whose true result is known by construction, and a way to sweep them."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from loadbench.backend import Backend, Knob, Stream, index_batches
from loadbench_backends.imagefolder import ImageFolderBackend

# A bursty worker's batches cost these multiples of the mean, in turn.
BURST = (0.5, 0.5, 0.5, 0.5, 0.5, 3.5)
# A longer gap between two batches is idleness, and not the overhead of a batch.
OVERHEAD_S = 0.005
# Far longer than a step of the models that wait for it.
SLOW_BATCH_S = 0.1


class Known(Backend):
    """A real DataLoader whose workers take a fixed time for each sample, and no CPU."""

    formats = ("webdataset",)
    min_workers = 0
    knobs = {
        "sample_us": Knob(help="A sample's mean cost", default=2500),
        "bursty": Knob(help="Bunch that cost into every sixth batch", default=False),
        "slow_rank": Knob(
            help="One rank, counted from 1, whose samples cost 20 times more", default=99
        ),
        "prefetch_factor": Knob(help="Batches that each worker loads ahead", default=2),
    }

    def open(self, request):
        from torch.utils.data import DataLoader

        from loadbench_backends.torch_loader import LoaderStream

        class KnownStream(LoaderStream):
            def batches(self, epoch):
                sampler = index_batches(request, epoch)
                return self.start(
                    DataLoader(Sleeper(request), None, sampler=sampler, **self.arguments)
                )

        return KnownStream(request)


class Sleeper:
    def __init__(self, request):
        self.factor = 20 if request.rank + 1 == request.options["slow_rank"] else 1
        self.options = request.options
        self.calls = 0
        self.due = 0.0

    def __getitem__(self, indices):
        self.calls += 1
        weight = BURST[self.calls % len(BURST)] if self.options["bursty"] else 1
        # Oversleeping and the DataLoader's own work count towards the cost, so that it is exact.
        now = time.perf_counter()
        self.due = self.due if now - self.due < OVERHEAD_S else now
        self.due += self.factor * weight * len(indices) * self.options["sample_us"] / 1e6
        time.sleep(max(self.due - now, 0))
        return 0, 0


class Held(Backend):
    """One float32 batch in the host's memory, handed over again and again at no cost."""

    formats = ("folder",)
    min_workers = 0
    knobs = {"slow": Knob(help="Wait before each batch", default=False)}

    def open(self, request):
        return HeldStream(request)


class HeldStream(Stream):
    def batches(self, epoch):
        import torch

        request = self.request
        images = torch.rand(request.batch_size, 3, request.image_size, request.image_size)
        labels = torch.arange(request.batch_size) % 2
        if request.pin_memory:
            images = images.pin_memory()
            labels = labels.pin_memory()
        while True:
            if request.options["slow"]:
                time.sleep(SLOW_BATCH_S)
            yield images, labels

    def close(self):
        """Nothing runs in the background."""


class Twin(ImageFolderBackend):
    """The stock loader, with a knob that does nothing."""

    knobs = {**ImageFolderBackend.knobs, "copy": Knob(help="Nothing", default=1)}


@contextmanager
def environment():
    """Variables with which loadbench finds these backends."""
    with tempfile.TemporaryDirectory() as folder:
        info = Path(folder, "known-1.dist-info")
        info.mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: known\nVersion: 1\n")
        (info / "entry_points.txt").write_text(
            "[loadbench.backends]\n"
            "known = known_backend:Known\n"
            "held = known_backend:Held\n"
            "twin = known_backend:Twin\n"
        )
        paths = [folder, str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]
        yield os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def loadbench(*words):
    """Run a command. Returns what it printed."""
    with environment() as variables:
        command = [sys.executable, "-m", "loadbench", *map(str, words)]
        return subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True).stdout


def sweep(out, *words):
    """Sweep into `out`. Returns the JSON report, and the seconds that the command took."""
    started = time.perf_counter()
    loadbench("sweep", *words, "--out", out, "--overwrite")
    seconds = time.perf_counter() - started
    return json.loads(loadbench("report", out, "--format", "json")), seconds


def shards(root, samples):
    """Data for `Known`, which never reads it. Shards, so that no stock loader joins the sweep."""
    from loadbench.data import sample

    sample.generate(root / f"folder{samples}", {"train": samples})
    loadbench(
        "shard", root / f"folder{samples}", root / f"shards{samples}", "--format", "webdataset"
    )
    return root / f"shards{samples}"
