"""Each backend's supply against a plain script on the same library doing the same work."""

from statistics import median

from harness import Targets, arguments, interleave, ratio
from loaders import prepared

BACKENDS = ("imagefolder", "webdataset", "tfds", "dali")


def main() -> None:
    parser = arguments(__doc__, rounds=7)
    parser.add_argument("--backend", action="append", choices=BACKENDS)
    args = parser.parse_args()
    targets = Targets()
    with prepared(args.photos) as bench:
        for name in args.backend or BACKENDS:
            rates = interleave(
                {name: bench.ours(name), "plain": bench.plain(name, name)}, args.rounds
            )
            label = f"{name} ({median(rates[name]):,.0f} images/s) / plain script"
            targets.check(label, ratio(*rates.values()), low=0.9)
    targets.finish()


if __name__ == "__main__":
    main()
