"""What a part is given: the data, its time, and ways to run loadbench and to record checks."""

import json
import shlex
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import loadbench
from gpu.outcomes import Check, Status

CHECKS_FILE = "checks.jsonl"

Json = dict[str, Any]


class Skip(Exception):
    """What a check needs is not here. The message says what that is."""


@dataclass(frozen=True)
class Size:
    """How large the jobs are on one device."""

    pictures: int
    model: str
    image_size: int
    batch_size: int
    window_s: float
    repeats: int


SIZES = {
    # ResNet-50 in fp32 needs about 11 GB at this batch size.
    "cuda": Size(2048, "resnet50", image_size=224, batch_size=128, window_s=2, repeats=2),
    "cpu": Size(64, "resnet18", image_size=32, batch_size=4, window_s=0.1, repeats=1),
}


@dataclass(frozen=True)
class Context:
    """One part's view of the run."""

    name: str
    device: str
    scratch: Path
    """Shared by all parts. Each has a folder of its own name there."""
    deadline: float
    """When the part is stopped, by `time.time`."""

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def size(self) -> Size:
        return SIZES[self.device]

    @property
    def folder(self) -> Path:
        return self.scratch / self.name

    @property
    def pictures(self) -> Path:
        """An image folder, which has only the split `train`."""
        return self.scratch / "pictures"

    def seconds_left(self) -> float:
        return self.deadline - time.time()

    def record(self, name: str, status: Status, detail: str = "", /, **evidence: Any) -> None:
        """Write a check down at once, so that it outlives a part that crashes or is stopped."""
        line = json.dumps(asdict(Check(name, status, detail, evidence)))
        with (self.folder / CHECKS_FILE).open("a") as file:
            file.write(line + "\n")

    def expect(self, name: str, holds: bool, detail: str = "", /, **evidence: Any) -> None:
        self.record(name, Status.PASSED if holds else Status.FAILED, detail, **evidence)

    def compare(self, name: str, rate: float, truth: float, within: float, **evidence: Any) -> None:
        """Check a rate against the true one. The CPU's windows are too short to be judged."""
        error = rate / truth - 1
        detail = f"{rate:,.0f} against {truth:,.0f} images/s: {error:+.1%}"
        evidence |= {"images_per_s": rate, "true_images_per_s": truth, "error": error}
        if self.on_gpu:
            self.expect(name, abs(error) <= within, f"{detail}, target {within:.0%}", **evidence)
        else:
            self.record(name, Status.MEASURED, f"{detail}, not judged on the CPU", **evidence)

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Turn an exception into a check of this name, so that the part goes on."""
        try:
            yield
        except Skip as reason:
            self.record(name, Status.SKIPPED, str(reason))
        except Exception as error:
            detail = f"{type(error).__name__}: {error}"
            self.record(name, Status.FAILED, detail, traceback=traceback.format_exc())

    def loadbench(
        self, *words: object, env: Mapping[str, str] | None = None
    ) -> subprocess.CompletedProcess[str]:
        """Run a command as a user would. Its progress goes to the part's log."""
        arguments = [str(word) for word in words]
        print(f"$ loadbench {shlex.join(arguments)}", flush=True)
        command = [sys.executable, "-m", "loadbench", *arguments]
        return subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True)

    def measure(
        self, label: str, *words: object, env: Mapping[str, str] | None = None, **flags: object
    ) -> Json:
        """Run `sweep` or `run` into the folder `label`, and return the JSON report."""
        out = self.folder / label
        arguments = [*words, "--out", out]
        for name, value in flags.items():
            arguments += ["--" + name.replace("_", "-"), value]
        done = self.loadbench(*arguments, env=env)
        print(done.stdout, flush=True)
        if done.returncode:
            raise RuntimeError(f"loadbench ended with status {done.returncode}. See the log.")
        return loadbench.load_report(out).to_dict()

    def expect_no_problems(self, name: str, report: Json) -> None:
        problems = [f"{each['what']}: {each['cause']}" for each in report["problems"]]
        self.expect(name, not problems, "; ".join(problems))


def read_checks(folder: Path) -> list[Check]:
    """Read what a part has recorded so far."""
    path = folder / CHECKS_FILE
    if not path.exists():
        return []
    *whole_lines, _being_written = path.read_text().split("\n")
    rows = [json.loads(line) for line in whole_lines]
    return [Check(**row | {"status": Status(row["status"])}) for row in rows]
