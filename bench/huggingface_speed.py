"""turbo on Hugging Face datasets against a folder, and the huggingface backend against a script."""

import time
from functools import partial
from statistics import median

import datasets
import pyarrow.parquet

from harness import Targets, arguments, interleave, photographs, ratio
from loadbench.data.dataset import open_dataset
from loaders import prepared

# How `datasets` has written Parquet, where that differs from today's `to_parquet`.
SNAPPY_LAYOUTS = {
    "snappy, 100 rows": {"row_group_size": 100},
    "snappy, one group": {"use_content_defined_chunking": True},
}
LAYOUTS = ("arrow", "parquet", *SNAPPY_LAYOUTS)


def write_datasets(root) -> None:
    files = photographs(root / "folder")
    # Each copy gets its own ending, or Parquet's dictionary would store it only once.
    images = [{"bytes": image + name.encode(), "path": None} for name, image, _ in files.contents()]
    labels = datasets.ClassLabel(names=list(files.classes))
    features = datasets.Features(image=datasets.Image(), label=labels)
    rows = datasets.Dataset.from_dict({"image": images, "label": files.labels}, features)
    rows.save_to_disk(root / "arrow")
    rows.to_parquet(root / "parquet" / "train.parquet")
    for name, options in SNAPPY_LAYOUTS.items():
        (root / name).mkdir()
        pyarrow.parquet.write_table(rows.data.table, root / name / "train.parquet", **options)


def main() -> None:
    args = arguments(__doc__).parse_args()
    targets = Targets()
    peaks = {name: [] for name in ("folder", *LAYOUTS)}
    with prepared(args.photos) as bench:
        write_datasets(bench.root)
        for name in LAYOUTS:
            started = time.process_time()
            data = open_dataset([bench.root / name], print).sources[0].load(None)
            cost_ms = 1000 * (time.process_time() - started) / len(data)
            targets.check(f"indexing {name}, CPU ms an image", cost_ms)

        def turbo(name: str) -> float:
            record = bench.record("turbo", data=name)
            peaks[name].append(record.measurement.pss_bytes)
            return record.images_per_s

        rates = interleave({name: partial(turbo, name) for name in peaks}, args.rounds)
        cases = {
            "backend": bench.ours("huggingface", data="arrow"),
            "script": bench.plain("huggingface", "huggingface"),
        }
        rates |= interleave(cases, args.rounds)
    for name, values in rates.items():
        print(f"{name:<28} {median(values):8,.0f} images/s")
    for name in LAYOUTS:
        targets.check(
            f"turbo on {name} / on a folder", ratio(rates[name], rates["folder"]), low=0.9
        )
        targets.check("  its peak PSS / that", ratio(peaks[name], peaks["folder"]), high=1.1)
    share = ratio(rates["backend"], rates["script"])
    targets.check("huggingface / a plain script", share, low=0.9, high=1.1)
    targets.finish()


if __name__ == "__main__":
    main()
