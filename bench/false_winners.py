"""How often two copies of the stock loader are named different, on real photographs."""

import tempfile
from itertools import combinations
from pathlib import Path

from harness import Targets, arguments
from known_backend import sweep
from loadbench.analysis.evidence import Evidence
from loadbench.schema import results
from loadbench.system.cpu import usable_cores

COPIES = 6


def main() -> None:
    args = arguments(__doc__, rounds=3).parse_args()
    named = []
    knobs = ("--set", f"copy={','.join(map(str, range(1, COPIES + 1)))}", "--set", "decoder=pillow")
    options = (
        "--backend",
        "twin",
        "--normalize",
        "workers",
        "--loader-only",
        "--exhaustive",
        *knobs,
    )
    with tempfile.TemporaryDirectory() as out:
        for seed in range(args.rounds):
            sweep(out, args.photos, *options, "--workers", usable_cores(), "--seed", seed)
            evidence = Evidence(results.load(Path(out)))
            for pair in combinations(evidence.measured_settings(), 2):
                gains = (evidence.gain(*pair), evidence.gain(*reversed(pair)))
                named.append(any(gain and gain.is_gain for gain in gains))
            print(f"identical trials spread by {evidence.spread():.1%}")
    targets = Targets()
    targets.check(
        f"share of {len(named)} comparisons named different", sum(named) / len(named), high=0.05
    )
    targets.finish()


if __name__ == "__main__":
    main()
