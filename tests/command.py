"""Run the command line as a user would."""

import os
import subprocess
import sys

# Flags that make a trial as short as it can be.
QUICK = ("--seconds", "0.1", "--batch-size", "4", "--image-size", "32", "--repeats", "1")
# Only a hang takes this long, even on a busy machine.
HANG_S = 900


def arguments(*words):
    return [sys.executable, "-m", "loadbench", *map(str, words)]


def loadbench(*words, status=0, env=None, **options):
    """Run a command in a new process, and check its exit status. `env` adds to the environment."""
    done = subprocess.run(
        arguments(*words),
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        timeout=HANG_S,
        **options,
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done
