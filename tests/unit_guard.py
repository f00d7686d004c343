"""Fail any test under tests/unit that starts a process, which keeps `make test-quick` quick."""

import inspect
import multiprocessing.process
import sys

import pytest

# Python's audit events: https://docs.python.org/3/library/audit_events.html
PROCESS_EVENTS = {
    "subprocess.Popen",
    "os.fork",
    "os.forkpty",
    "os.posix_spawn",
    "os.spawn",
    "os.system",
}

_guarding = False


def pytest_configure():
    sys.addaudithook(audit)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Guard a unit test from the setup of its fixtures to their teardown."""
    if not item.path.is_relative_to(item.config.rootpath / "tests" / "unit"):
        return (yield)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "_guarding", True)
        # Its "spawn" and "forkserver" methods raise no audit event.
        patch.setattr(multiprocessing.process.BaseProcess, "start", refuse)
        return (yield)


def audit(event, arguments):
    # Some libraries run a program as they are imported, as matplotlib does to list the fonts.
    if _guarding and event in PROCESS_EVENTS and not is_importing():
        refuse(arguments[:2])


def is_importing():
    frames = inspect.stack(context=0)
    return any(frame.filename == "<frozen importlib._bootstrap>" for frame in frames)


def refuse(process):
    pytest.fail(f"a unit test may not start a process: {process}. Move it to tests/integration.")
