"""A data format and a backend, as another package would add them.

A toy dataset is a folder with `train.toy`, and perhaps `validation.toy`. Each is a JSON object
that holds the class names, and every sample's label and image. The package would declare:

    [project.entry-points."loadbench.formats"]
    toy = "toy_plugin:ToyFormat"

    [project.entry-points."loadbench.backends"]
    toyloader = "toy_plugin:ToyBackend"
"""

import base64
import io
import json

import numpy as np
from PIL import Image

from loadbench.backend import MEAN, STD, Backend, DataFormat, Source, Split, Stream, index_batches


class ToyFormat(DataFormat):
    description = "toy files"

    def find_in_folder(self, folder):
        splits = [name for name in ("train", "validation") if (folder / f"{name}.toy").is_file()]
        return [self._source(folder, split) for split in splits]

    def _source(self, folder, split):
        file = folder / f"{split}.toy"
        return Source(split=split, format="toy", path=folder, load=lambda limit: ToySplit(file))


class ToySplit(Split):
    format = "toy"

    def __init__(self, file):
        stored = json.loads(file.read_bytes())
        self.file = file
        self.classes = tuple(stored["classes"])
        self.labels = [sample["label"] for sample in stored["samples"]]
        self.images = [base64.b64decode(sample["image"]) for sample in stored["samples"]]

    def __len__(self):
        return len(self.labels)

    def files(self):
        yield str(self.file)

    def contents(self):
        for index, image in enumerate(self.images):
            yield f"sample {index}", image, self.labels[index]


class ToyBackend(Backend):
    formats = ("toy",)
    min_workers = 0

    def caveat(self, options):
        return "no crop or flip"

    def open(self, request):
        return ToyStream(request)


class ToyStream(Stream):
    def batches(self, epoch):
        import torch  # Not at the top: planning imports this module, and must stay quick.

        data = self.request.data
        for indices in index_batches(self.request, epoch):
            pixels = np.stack([self._load(data.images[index]) for index in indices])
            labels = [data.labels[index] for index in indices]
            yield torch.from_numpy(pixels).permute(0, 3, 1, 2), torch.tensor(labels)

    def _load(self, encoded):
        size = self.request.image_size
        pixels = np.asarray(Image.open(io.BytesIO(encoded)).convert("RGB").resize((size, size)))
        if self.request.uint8:
            return pixels
        return ((pixels / 255 - MEAN) / STD).astype(np.float32)

    def close(self):
        pass
