"""Run the command line as a user would."""

import os
import subprocess
import sys

QUICK = ("--seconds", "0.1", "--batch-size", "4", "--image-size", "32", "--repeats", "1")


def arguments(*words):
    return [sys.executable, "-m", "loadbench", *map(str, words)]


def loadbench(*words, status=0, env=None, **options):
    done = subprocess.run(
        arguments(*words),
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        timeout=400,
        **options,
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done
