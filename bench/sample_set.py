"""How closely the generated sample set matches real photographs, and how long it takes to make."""

import io
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

from PIL import Image

from harness import Targets, arguments, interleave, photographs, ratio
from loadbench.data import sample


def decode_ms(contents: list[bytes]) -> float:
    started = time.process_time()
    for data in contents:
        Image.open(io.BytesIO(data)).convert("RGB")
    return 1000 * (time.process_time() - started) / len(contents)


def main() -> None:
    args = arguments(__doc__, rounds=3).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        started = time.perf_counter()
        sample.generate(Path(scratch), sample.SPLITS)
        generate_s = time.perf_counter() - started
        sets = {"generated": photographs(Path(scratch)), "real": photographs(args.photos)}
        contents = {
            name: [Path(p).read_bytes() for p in files.files()] for name, files in sets.items()
        }
    times = interleave(
        {name: partial(decode_ms, data) for name, data in contents.items()}, args.rounds
    )
    generated, real = (statistics.mean(map(len, data)) for data in contents.values())
    targets = Targets()
    targets.check("seconds to generate", generate_s, high=15)
    targets.check("mean file size, generated / real", generated / real, 0.8, 1.2)
    targets.check("mean decoding time, generated / real", ratio(*times.values()), 0.8, 1.2)
    targets.finish()


if __name__ == "__main__":
    main()
