"""ImageFolder over loadbench's file list, so that every backend has the same samples and labels."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import PIL
import torch
import torchvision
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import pil_loader
from torchvision.io import ImageReadMode, decode_image, read_file

from loadbench.backend import Batch, ImageFiles, LoadbenchError, Request, index_batches
from loadbench.backend.internal import time_steps
from loadbench.backend.torch_loader import (
    LoaderStream,
    Transform,
    batching_costs,
    pillow_transform,
    seeded,
    tensor_transform,
    transform_code,
)
from loadbench_backends.imagefolder import simd


class _Samples:
    """ImageFolder's list of (path, label), made on demand from the packed names."""

    def __init__(self, files: ImageFiles) -> None:
        self._files = files

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> tuple[str, int]:
        label = int(self._files.labels[index])
        return self._files.path(index), label


class _Folder(ImageFolder):  # type: ignore[misc]
    def __init__(self, request: Request) -> None:
        # ImageFolder's constructor only lists the files, which is already done.
        self.samples = _Samples(cast(ImageFiles, request.data))
        self.loader = _read_tensor if _uses_tensors(request) else pil_loader
        self.transform, self.target_transform = _transform(request), None

    def __getitems__(self, work: tuple[int, list[int]]) -> list[Any]:
        """One batch. Its crops depend on its seed, not on the worker that loads it."""
        seed, indices = work
        samples = []
        with seeded(seed):
            for index in indices:
                try:
                    samples.append(self[index])
                except (OSError, RuntimeError, Image.DecompressionBombError) as error:
                    path = self.samples[index][0]
                    raise LoadbenchError(f"cannot load {path}: {error}") from error
        return samples


class _Batches:
    def __init__(self, request: Request) -> None:
        self.request, self.epoch = request, 0

    def __iter__(self) -> Iterator[tuple[int, list[int]]]:
        request, epoch = self.request, self.epoch
        for step, indices in enumerate(index_batches(request, epoch)):
            yield request.seed_for(epoch, request.rank, step), indices


class FolderStream(LoaderStream):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        pillow = "pillow-simd" if simd.is_simd(PIL.__version__) else "pillow"
        if request.options["decoder"] == "pillow-simd" and pillow == "pillow":
            raise LoadbenchError(
                "this process has already loaded ordinary Pillow. Run `loadbench setup "
                f"pillow-simd`, then start Python with PYTHONPATH={simd.folder()}."
            )
        decoder = f"{pillow} {PIL.__version__}"
        if _uses_tensors(request):
            decoder = f"torchvision {torchvision.__version__}"
        self.details = {"decoder": decoder}
        self.code = self._code()
        self._sampler = _Batches(request)
        sampler: Any = self._sampler
        self._loader: DataLoader[Any] = DataLoader(
            _Folder(request), batch_sampler=sampler, **self.arguments
        )

    def _code(self) -> str:
        request, tensors = self.request, _uses_tensors(self.request)
        imports = ["import torch", "from torchvision.datasets import ImageFolder"]
        imports.append(
            "from torchvision.transforms import v2 as T"
            if tensors
            else "from torchvision import transforms as T"
        )
        lines = [transform_code(request, tensors), "dataset = ImageFolder(data, transform)"]
        if tensors:
            imports = [
                "from functools import partial",
                *imports,
                "from torchvision.io import decode_image",
            ]
            lines[1] = (
                'dataset = ImageFolder(data, transform, loader=partial(decode_image, mode="RGB"))'
            )
        elif request.options["decoder"] == "pillow-simd":
            lines.insert(
                0, f"# Start Python with PYTHONPATH={str(simd.folder())!a} to load Pillow-SIMD."
            )
        lines.append(self.loader_code(f"batch_size={request.batch_size}", "shuffle=True"))
        return "\n".join([*imports, "", *lines])

    def batches(self, epoch: int) -> Iterator[Batch]:
        self._sampler.epoch = epoch
        return self.start(self._loader)


def stage_costs(request: Request) -> dict[str, float]:
    files = cast(ImageFiles, request.data)
    indices = (index for batch in index_batches(request, 0) for index in batch)
    contents = (Path(files.path(index)).read_bytes() for index in indices)

    def decode(data: bytes) -> Any:
        if _uses_tensors(request):
            return decode_image(
                torch.frombuffer(bytearray(data), dtype=torch.uint8), ImageReadMode.RGB
            )
        return Image.open(io.BytesIO(data)).convert("RGB")

    transform = _transform(request)
    sample = transform(decode(next(contents)))
    return time_steps(contents, {"decode": decode, "augment": transform}) | batching_costs(
        sample, request
    )


def _uses_tensors(request: Request) -> bool:
    return request.options["decoder"] == "torchvision"


def _transform(request: Request) -> Transform:
    return tensor_transform(request) if _uses_tensors(request) else pillow_transform(request)


def _read_tensor(path: str) -> Any:
    # `read_file` takes only names that are valid UTF-8.
    data = (
        read_file(path)
        if path.isascii()
        else torch.frombuffer(bytearray(Path(path).read_bytes()), dtype=torch.uint8)
    )
    return decode_image(data, ImageReadMode.RGB)
