"""Decoding and augmentation on the GPU, with PyTorch's own libraries."""

from collections.abc import Mapping
from importlib import import_module
from typing import ClassVar

from loadbench.backend import (
    Backend,
    Options,
    Problem,
    RecordShards,
    Request,
    Split,
    Stream,
    TarShards,
)
from loadbench_backends.turbo import TurboBackend


class NvjpegBackend(Backend):
    formats = TurboBackend.formats
    streams = True
    made_for_cuda = True
    skips_bad_files = True
    knobs: ClassVar = {name: TurboBackend.knobs[name] for name in ("access", "readers")}

    def problem(self, data: Split | None, options: Options) -> Problem | None:
        if isinstance(data, TarShards | RecordShards) and data.compressed:
            return Problem("nvjpeg cannot index compressed shards", "Decompress them with gunzip.")
        return None

    def remark(self, device: str) -> str | None:
        if self.computes_on(device):
            return None
        return (
            "nvjpeg decoded on the CPU. That says nothing about its GPU decoding, "
            "which needs --device cuda."
        )

    def computes_on(self, device: str) -> bool:
        return device.startswith("cuda")

    def preload(self) -> None:
        import_module(f"{__name__}.stream")
        import_module("loadbench_backends.tensor_decoder").libraries()

    def open(self, request: Request) -> Stream:
        from loadbench_backends.nvjpeg.stream import NvjpegStream

        return NvjpegStream(request)

    def stage_costs(self, request: Request) -> Mapping[str, float]:
        if self.computes_on(request.device):
            return {}  # The work is the GPU's, and shows as contention with the model.
        from loadbench_backends.nvjpeg.stream import stage_costs

        return stage_costs(request)
