"""The cache between real processes, some of which are killed."""

import subprocess
import sys
from contextlib import contextmanager

import pytest

from loadbench.util.cache import CacheEntry, evict
from loadbench.util.errors import BusyError
from loadbench.util.files import locked

pytestmark = pytest.mark.needs("linux")

PRELUDE = """
import os, sys
from pathlib import Path
from loadbench.util.cache import CacheEntry, Lease
from loadbench.util.files import locked

folder = Path(sys.argv[1])
entry = CacheEntry(folder / "entry")

def pause():
    print("paused", flush=True)
    sys.stdin.read()
"""


@contextmanager
def killed_afterwards(program, folder):
    """Run a program until it pauses, and kill it when the block ends."""
    command = [sys.executable, "-c", PRELUDE + program, str(folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"paused\n"
            yield
        finally:
            process.kill()
            process.wait()


def files(folder):
    return sorted(path.name for path in folder.rglob("*") if path.is_file())


def test_a_lease_outlives_a_forked_child_and_ends_with_its_process(tmp_path):
    program = """
lease = Lease(entry)
entry.get(lambda draft: draft.write_text("data"))
if os.fork() == 0:
    sys.exit()
os.wait()
pause()
"""
    with killed_afterwards(program, tmp_path):
        evict(tmp_path, keep=0)
        assert CacheEntry(tmp_path / "entry").read() == b"data"
    evict(tmp_path, keep=0)
    assert files(tmp_path) == []


def test_a_draft_is_left_to_its_builder_and_removed_once_that_is_killed(tmp_path):
    program = 'entry.get(lambda draft: (draft.write_text("half"), pause()))'
    other = CacheEntry(tmp_path / "other")
    with killed_afterwards(program, tmp_path):
        other.offer(b"data")
        assert "new" in files(tmp_path)
    other.offer(b"data")
    assert files(tmp_path) == ["other", "other.checksum"]


def test_a_killed_process_leaves_its_folder_unlocked(tmp_path):
    with (
        killed_afterwards("with locked(folder, wait=False): pause()", tmp_path),
        pytest.raises(BusyError),
        locked(tmp_path, wait=False),
    ):
        pass
    with locked(tmp_path, wait=False):
        pass
    assert files(tmp_path) == []
