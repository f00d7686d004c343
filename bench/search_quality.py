"""The default search against the exhaustive one on 48 points: its time, and its pick."""

import tempfile
from pathlib import Path

from harness import Targets, arguments
from known_backend import shards, sweep

KNOWN = ("--backend", "known", "--batch-size", "16", "--workers", "1-8", "--emulate", "2500")
KNOWN += ("--set", "sample_us=2000,3000,5000", "--set", "prefetch_factor=2,4")
REAL = ("--backend", "imagefolder", "--workers", "0-3", "--normalize", "workers,device")
REAL += ("--set", "decoder=pillow,torchvision", "--emulate", "v100")
IDENTITY = ("label", "workers", "amp", "channels_last")


def main() -> None:
    parser = arguments(__doc__, photos=False)
    parser.add_argument("photos", nargs="?", help="real photographs; without them, known answers")
    photos = parser.parse_args().photos
    targets = Targets()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        grid = (photos, *REAL) if photos else (shards(root, 512), *KNOWN)
        searched, search_s = sweep(root / "out", *grid, "--seconds", "1")
        whole, whole_s = sweep(root / "out", *grid, "--seconds", "1", "--exhaustive")
    pick = searched["best"]
    points = whole["measured"]
    print(f"{len(points)} points; the search took {search_s:.0f} s, the whole grid {whole_s:.0f} s")
    targets.check("search time / exhaustive time", search_s / whole_s, high=0.25)
    if photos:
        same = next(p for p in points if all(p[key] == pick[key] for key in IDENTITY))
        share = same["images_per_s"] / points[0]["images_per_s"]
        print(f"in the exhaustive run, the pick gave {share:.2f} of the highest figure")
    else:
        truth = min(pick["workers"] * 1e6 / pick["options"]["sample_us"], 2500)
        targets.check("the pick's true rate / the best true rate", truth / 2500, low=0.95)
    targets.finish()


if __name__ == "__main__":
    main()
