"""Build the abi3 manylinux wheel that has libjpeg-turbo inside. `make wheel` runs this.

Usage: build_wheel.py OUT [JPEG_LICENSE]
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tomlkit

CHECKOUT = Path(__file__).resolve().parents[1]
# What the Independent JPEG Group's licence requires of any binary that holds its code.
CREDIT = "This software is based in part on the work of the Independent JPEG Group."
JPEG_LICENSES = "IJG AND BSD-3-Clause AND Zlib"


def run(*command: str | Path) -> str:
    """Return a command's output, or stop and show it if the command fails."""
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\nThis failed: {' '.join(map(str, command))}")
    return done.stdout.strip()


def system_jpeg_license() -> Path:
    """Find the licence in the Debian package of the libjpeg that the compiler links."""
    compiler = os.environ.get("CC", "cc").split()
    if not shutil.which(compiler[0]):
        sys.exit(f"There is no compiler named {compiler[0]}. On Debian: apt install gcc")
    library = Path(run(*compiler, "-print-file-name=libjpeg.so")).resolve()
    if not library.exists():
        sys.exit("The compiler finds no libjpeg. On Debian: apt install libjpeg-dev")
    if shutil.which("dpkg-query"):
        owner = subprocess.run(["dpkg-query", "--search", library], capture_output=True, text=True)
        package = owner.stdout.partition(":")[0]
        path = Path("/usr/share/doc", package, "copyright")
        if path.is_file():
            return path
    sys.exit(f"The wheel must hold the licence of {library}. Give it: make wheel JPEG_LICENSE=FILE")


def unpacked_source(scratch: Path) -> Path:
    """Copy the source by way of an sdist, which leaves out whatever earlier builds left behind."""
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "-o", scratch, CHECKOUT)
    (sdist,) = scratch.glob("*.tar.gz")
    source = scratch / "source"
    source.mkdir()
    run("tar", "-xf", sdist, "-C", source, "--strip-components=1")
    return source


def add_license(source: Path, jpeg_license: Path) -> None:
    """Put libjpeg-turbo's licence beside ours, and name it in the wheel's metadata."""
    name = "LICENSE.libjpeg-turbo"
    (source / name).write_bytes(f"{CREDIT}\n\n".encode() + jpeg_license.read_bytes())
    pyproject = source / "pyproject.toml"
    document = tomlkit.parse(pyproject.read_bytes())
    document["project"]["license"] += f" AND {JPEG_LICENSES}"
    document["project"]["license-files"].append(name)
    pyproject.write_text(tomlkit.dumps(document), encoding="utf-8")


def build(out: Path, jpeg_license: Path) -> Path:
    """Build the wheel, and return its path in `out`."""
    os.environ["LOADBENCH_PORTABLE_WHEEL"] = "1"
    # auditwheel looks for patchelf on the PATH.
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        source = unpacked_source(scratch)
        add_license(source, jpeg_license)
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", scratch, source)
        (plain,) = scratch.glob("*.whl")
        # This copies libjpeg in under a name of its own, and picks the oldest tag that is true.
        run(sys.executable, "-m", "auditwheel", "repair", "-w", scratch / "repaired", plain)
        (wheel,) = scratch.glob("repaired/*.whl")
        out.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy(wheel, out))


def main(out: str, jpeg_license: str | None = None) -> None:
    if sys.platform != "linux":
        sys.exit("A manylinux wheel can be built only on Linux. Here, use: pip install .")
    license_path = Path(jpeg_license or system_jpeg_license())
    if not license_path.is_file():
        sys.exit(f"JPEG_LICENSE is {license_path}, which is no file. Give libjpeg-turbo's licence.")
    print(build(Path(out), license_path))


if __name__ == "__main__":
    main(*sys.argv[1:])
