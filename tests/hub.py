"""Write Hugging Face datasets with the real library."""

from pictures import encode, numbered

NAMES = ("oak", "ash", "elm")


def dataset(images, labels, names=NAMES):
    """An image is its bytes, or what the library stores for it."""
    import datasets

    datasets.disable_progress_bars()
    stored = [{"bytes": each, "path": None} if isinstance(each, bytes) else each for each in images]
    columns = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=[*names]))
    return datasets.Dataset.from_dict({"image": stored, "label": list(labels)}, columns)


def numbered_images(count):
    return [encode(numbered(number, number % 3), quality=95) for number in range(count)]


def numbered_dataset(count=12):
    return dataset(numbered_images(count), [number % 3 for number in range(count)])


def write_parquet(rows, folder, split="train", files=1):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(files):
        part = rows.shard(files, number, contiguous=True)
        with (folder / f"{split}-{number:05}-of-{files:05}.parquet").open("wb") as file:
            part.to_parquet(file)
    return folder
