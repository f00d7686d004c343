"""Pack the GPU check with its libraries, for a machine that has torch and no network."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

ROOT = Path(__file__).parents[1]
NAME = "gpu-check"
MAX_BYTES = 60_000_000
# Each version adds over 20 MB, so the pack cannot serve them all. This is Ubuntu 24.04's.
PYTHONS = ("3.12",)
# The machine's own torch is what is checked, and torchvision brings the other two.
ALREADY_THERE = {"torch", "torchvision", "numpy", "pillow"}
TEST_TOOLS = ("hypothesis", "pytest>=8", "pytest-xdist")
# pip judges a requirement's marker by the Python that runs it, whichever Python it downloads for.
# So it would miss these, which only Python 3.10 needs. And the machine may have no pip.
ALSO_PACKED = ("async-timeout<6", "exceptiongroup", "tomli", "pip")
# Ubuntu 20.04, Debian 10 and RHEL 8 have at least this version of glibc 2.
GLIBC_MINOR = 28


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path, help="loadbench's own, from `make wheel`")
    parser.add_argument("--out", type=Path, default=Path("dist", f"{NAME}.tar.gz"))
    parser.add_argument("--python", nargs="+", default=PYTHONS, help="the versions to pack for")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        downloads = Path(scratch, "downloads")
        pack = Path(scratch, NAME)
        wanted = [*requirements(args.wheel), *TEST_TOOLS]
        for python in args.python:
            print(f"Fetching the libraries for Python {python}", flush=True)
            _download([*wanted, *ALSO_PACKED], python, _platforms(args.wheel), downloads)
        _copy_checkout(pack)
        (pack / "wheels").mkdir()
        (pack / "wheels" / "requirements.txt").write_text("\n".join(wanted))
        for wheel in [args.wheel, *downloads.iterdir()]:
            if parse_wheel_filename(wheel.name)[0] not in ALREADY_THERE:
                shutil.copy(wheel, pack / "wheels")
        archive = Path(shutil.make_archive(str(pack), "gztar", scratch, NAME))
        size_bytes = archive.stat().st_size
        if size_bytes >= MAX_BYTES:
            sys.exit(
                f"The pack has {size_bytes / 1e6:.0f} MB, and must stay under "
                f"{MAX_BYTES / 1e6:.0f} MB. Give fewer versions of Python in PYTHONS."
            )
        args.out.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(archive, args.out)
    print(f"Wrote {args.out}: {size_bytes / 1e6:.1f} MB, for Python {', '.join(args.python)}.")


def requirements(wheel: Path) -> list[str]:
    """List what a wheel requires, without its extras and without what the machine has."""
    (info,) = [path for path in zipfile.Path(wheel).iterdir() if path.name.endswith(".dist-info")]
    wanted = []
    for text in PathDistribution(info).requires:
        requirement = Requirement(text)
        if requirement.name not in ALREADY_THERE and "extra" not in str(requirement.marker):
            wanted.append(text)
    return wanted


def _platforms(wheel: Path) -> list[str]:
    """List the platform tags for the processor that loadbench's wheel was built for."""
    machine = "aarch64" if wheel.stem.endswith("aarch64") else "x86_64"
    tags = [f"manylinux_2_{minor}_{machine}" for minor in range(GLIBC_MINOR, 4, -1)]
    return [*tags, f"manylinux2014_{machine}"]


def _download(wanted: list[str], python: str, platforms: list[str], folder: Path) -> None:
    command = [sys.executable, "-m", "pip", "download", "-q", "--only-binary=:all:"]
    command += ["--dest", str(folder), "--python-version", python]
    command += [f"--platform={platform}" for platform in platforms]
    if subprocess.run([*command, *wanted]).returncode:
        sys.exit(f"pip could not fetch the libraries for Python {python}. Its reason is above.")


def _copy_checkout(pack: Path) -> None:
    """Copy the files that git does not ignore. The tests read examples and docs too."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    for name in names:
        if (ROOT / name).is_file():
            (pack / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, pack / name)


if __name__ == "__main__":
    main()
