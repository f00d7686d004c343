"""Run the fuzz targets, one after another, with libFuzzer. `make fuzz` calls this.

Each target's corpus and findings stay in build/fuzz/NAME, so a run continues the last one.
"""

import argparse
import logging
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["loadbench", "tarfile"]):
    from targets import TARGETS, Native, Target

ROOT = Path(__file__).resolve().parent.parent
# An input is a few kilobytes, so a parser that needs more than this has no working limit.
LIMITS = ["-timeout=10", "-rss_limit_mb=2048", "-malloc_limit_mb=1100", "-max_len=16384"]
SANITIZERS = [
    "-fsanitize=fuzzer,address,undefined,float-cast-overflow",
    "-fno-sanitize-recover=all",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all of: {', '.join(TARGETS)}")
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--replay", help="run one target on this saved input alone")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(TARGETS):
        parser.error(f"no target is named {min(unknown)}. Choose from: {', '.join(TARGETS)}.")
    if len(arguments.names) == 1:
        fuzz(arguments.names[0], arguments.seconds, arguments.replay)
    if arguments.replay:
        parser.error("--replay needs the name of one target.")
    failed = []
    for name in arguments.names or TARGETS:
        command = [sys.executable, __file__, name, f"--seconds={arguments.seconds}"]
        if subprocess.run(command).returncode:
            failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}. The inputs are in build/fuzz/NAME.")


def fuzz(name: str, seconds: int, replay: str | None) -> None:
    """Hand this process over to libFuzzer, which ends it."""
    target = TARGETS[name]
    home = ROOT / "build/fuzz" / name
    corpus = home / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    flags = [*LIMITS, f"-max_total_time={seconds}", f"-artifact_prefix={home}/"]
    flags.append(replay or str(corpus))
    print(f"Fuzzing {name}", flush=True)
    if isinstance(target, Native):
        program = compiled(target, home)
        os.execv(program, [program, *flags])
    fuzz_in_python(target, home, flags)


def compiled(target: Native, home: Path) -> Path:
    if not shutil.which("clang"):
        sys.exit("The C targets need clang and libFuzzer (Debian: apt install clang).")
    program = home / "fuzzer"
    sources = [ROOT / source for source in target.sources]
    includes = {f"-I{source.parent}" for source in sources}
    command = ["clang", "-g", "-O2", *SANITIZERS, *includes, *sources, "-ljpeg", "-lm"]
    subprocess.run([*command, "-o", program], check=True)
    return program


def fuzz_in_python(target: Target, home: Path, flags: list[str]) -> None:
    scratch = home / "scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    os.environ["LOADBENCH_CACHE"] = str(scratch / "cache")
    warnings.simplefilter("ignore")
    logging.disable()
    atheris.Setup([sys.argv[0], *flags], lambda data: target.check(data, scratch))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
