"""Tar shards through the webdataset library and torch's DataLoader."""

from collections.abc import Mapping
from importlib import import_module
from typing import ClassVar

from loadbench.backend import RECIPES, Backend, Request, Stream
from loadbench_backends.loader_knobs import PREFETCH_FACTOR, data_loader_bytes


class WebDatasetBackend(Backend):
    formats = ("webdataset",)
    min_workers = 0
    in_timm = True
    streams = True
    recipes = tuple(RECIPES)
    skips_bad_files = True
    knobs: ClassVar = {"prefetch_factor": PREFETCH_FACTOR}

    def shared_memory_bytes(self, request: Request) -> int:
        return data_loader_bytes(request)

    def preload(self) -> None:
        import_module(f"{__name__}.stream")

    def open(self, request: Request) -> Stream:
        from loadbench_backends.webdataset.stream import TarStream

        return TarStream(request)

    def stage_costs(self, request: Request) -> Mapping[str, float]:
        from loadbench_backends.webdataset.stream import stage_costs

        return stage_costs(request)
