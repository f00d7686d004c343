"""Start the GPU check from a pack. The machine's own libraries are used, and never changed.

This file imports only the standard library, and passes its arguments to `gpu_check.py`.
"""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / "wheels"


def main() -> None:
    if not WHEELS.is_dir():
        sys.exit(f"{ROOT} is not a pack. Make one with `make gpu-pack`, or run `make gpu-check`.")
    for module in ("torch", "torchvision"):
        if not find_spec(module):
            sys.exit(
                f"{sys.executable} has no {module}, which the pack is too small to hold. "
                "Use the Python that you train with."
            )
    site = ROOT / "site" / sys.implementation.cache_tag
    (own_wheel,) = WHEELS.glob("loadbench-*.whl")
    _install("--no-deps", "--no-compile", "--upgrade", "--target", site, own_wheel, *_missing())
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), os.getenv("PYTHONPATH")]))
    script = ROOT / "bench" / "gpu_check.py"
    os.execv(sys.executable, [sys.executable, script, *sys.argv[1:]])


def _missing() -> list[str]:
    """Ask pip which of the pack's wheels this Python lacks, or has in too old a version."""
    plan = _install("--dry-run", "--report", "-", "--requirement", WHEELS / "requirements.txt")
    return [entry["download_info"]["url"] for entry in json.loads(plan)["install"]]


def _install(*arguments: str | Path) -> bytes:
    pip = min(WHEELS.glob("pip-*.whl")) / "pip"
    command = [sys.executable, pip, "--isolated", "--disable-pip-version-check", "install", "-q"]
    command += ["--no-index", "--find-links", WHEELS, "--root-user-action=ignore", *arguments]
    # The machine's own settings for pip may name an index, or forbid some versions.
    variables = os.environ | {"PIP_CONFIG_FILE": os.devnull}
    done = subprocess.run(command, stdout=subprocess.PIPE, env=variables)
    if done.returncode:
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        sys.exit(
            f"pip could not install the pack's libraries; its reason is above. If the pack has "
            f"none for this Python, make one with `make gpu-pack PYTHONS={version}`."
        )
    return done.stdout


if __name__ == "__main__":
    main()
