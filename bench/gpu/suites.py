"""The parts that run checks which exist already: `loadbench verify`, and the GPU tests."""

import json
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gpu.context import Context, Skip
from gpu.outcomes import Status
from loadbench.backend import registry

ROOT = Path(__file__).parents[2]
VERIFIED_SAMPLES = 256
# The suite verifies every backend on the CPU already.
SMALL_BACKEND = "imagefolder"
SMALL_KNOBS = ("--set", "decoder=pillow")
SMALL_TESTS = "test_core and cpu"
# The tests mostly wait for processes to start, and they time nothing.
TEST_PROCESSES = 4


def verify(context: Context) -> None:
    names = _backends_to_verify(context)
    words = ["verify", context.pictures, "--json", "--backend", ",".join(names)]
    words += ["--samples", VERIFIED_SAMPLES, "--image-size", context.size.image_size]
    if not context.on_gpu:
        words += SMALL_KNOBS
    done = context.loadbench(*words)
    if not done.stdout:
        raise RuntimeError(f"loadbench ended with status {done.returncode}. See the log.")
    findings = json.loads(done.stdout)["backends"]
    for finding in findings:
        mismatches = "; ".join(finding["mismatches"])
        context.expect(finding["label"], not mismatches, mismatches, figures=finding["figures"])
    for name in set(names) - {finding["backend"] for finding in findings}:
        context.record(name, Status.FAILED, "verify did not check it.")


def require_backend(name: str) -> None:
    """Raise `Skip` if a backend's libraries are not installed."""
    problem = registry.get(name).problem(None, registry.resolve_options(name, {}))
    if problem:
        raise Skip(problem.reason)


def _backends_to_verify(context: Context) -> list[str]:
    names = []
    for name in registry.names():
        with context.attempt(name):
            backend = registry.get(name)
            if not backend.reads_data or "factory" in backend.formats:
                continue
            require_backend(name)
            if not context.on_gpu and name != SMALL_BACKEND:
                raise Skip("the small version leaves it out")
            names.append(name)
    return names


def tests(context: Context) -> None:
    for module in ("pytest", "hypothesis"):
        if not find_spec(module):
            raise Skip(f"{module} is not installed")
    import pytest

    os.chdir(ROOT)
    os.environ.pop("CI", None)  # With it, a test whose library is missing fails.
    # The other files import tools that a borrowed machine lacks.
    files = [path for path in Path("tests").rglob("test_*.py") if b"mark.gpu" in path.read_bytes()]
    arguments = [*sorted(map(str, files)), "-q", "--continue-on-collection-errors"]
    arguments += ["-p", "no:cacheprovider", "--basetemp", str(context.scratch / "pytest")]
    if context.on_gpu:
        arguments += ["-m", "gpu"]
    else:
        arguments += ["-k", SMALL_TESTS]
    if context.on_gpu and find_spec("xdist"):
        arguments += ["-n", str(TEST_PROCESSES)]
    code = pytest.main(arguments, plugins=[_Recorder(context)])
    if code != pytest.ExitCode.OK:
        context.record("pytest", Status.FAILED, f"It ended with status {int(code)}.")


class _Recorder:
    """A pytest plugin that records each test as soon as it ends."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.passed and report.when == "call":
            self._context.record(report.nodeid, Status.PASSED)
        else:
            self.pytest_collectreport(report)

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            text = report.longreprtext
            last_line = text.rstrip().rpartition("\n")[2]
            self._context.record(report.nodeid, Status.FAILED, last_line, traceback=text)
        elif hasattr(report, "wasxfail"):
            self._context.record(report.nodeid, Status.SKIPPED, "It is expected to fail.")
        elif report.skipped:
            _path, _line, reason = report.longrepr
            self._context.record(report.nodeid, Status.SKIPPED, reason.removeprefix("Skipped: "))
