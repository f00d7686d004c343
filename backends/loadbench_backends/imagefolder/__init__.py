"""torchvision's ImageFolder and torch's DataLoader. With its defaults, the stock pipeline."""

from collections.abc import Mapping
from importlib import import_module
from typing import ClassVar

from loadbench.backend import Backend, Knob, Options, Problem, Request, Split, Stream
from loadbench.backend.internal import data_loader_bytes
from loadbench_backends.imagefolder import simd


class ImageFolderBackend(Backend):
    formats = ("folder",)
    min_workers = 0
    in_timm = True
    recipes = ("basic", "randaugment", "trivialaugment")
    knobs: ClassVar = {
        "decoder": Knob(
            help="What decodes and resizes",
            default="pillow",
            choices=("pillow", "pillow-simd", "torchvision"),
            sweep=("pillow-simd", "torchvision"),
        ),
        "prefetch_factor": Knob(help="Batches that each worker loads ahead", default=2),
        "persistent_workers": Knob(help="Keep the workers between epochs", default=False),
    }
    components: ClassVar = {"pillow-simd": simd.build}

    def problem(self, data: Split | None, options: Options) -> Problem | None:
        return simd.problem() if options["decoder"] == "pillow-simd" else None

    def environment(self, options: Options) -> Mapping[str, str]:
        return simd.environment() if options["decoder"] == "pillow-simd" else {}

    def shared_memory_bytes(self, request: Request) -> int:
        return data_loader_bytes(request)

    def preload(self) -> None:
        import_module(f"{__name__}.stream")

    def open(self, request: Request) -> Stream:
        from loadbench_backends.imagefolder.stream import FolderStream

        return FolderStream(request)

    def stage_costs(self, request: Request) -> Mapping[str, float]:
        from loadbench_backends.imagefolder.stream import stage_costs

        return stage_costs(request)
