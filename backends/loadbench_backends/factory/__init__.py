"""The user's own Dataset or DataLoader, with the loader's settings swept around it."""

from collections.abc import Mapping
from typing import ClassVar

from loadbench.backend import Backend, Examination, Request, Stream
from loadbench_backends.loader_knobs import PERSISTENT_WORKERS, PREFETCH_FACTOR


class FactoryBackend(Backend):
    formats = ("factory",)
    min_workers = 0
    knobs: ClassVar = {
        "prefetch_factor": PREFETCH_FACTOR,
        "persistent_workers": PERSISTENT_WORKERS,
    }

    def examine(self, reference: str) -> Examination:
        from loadbench_backends.factory.examine import examine

        return examine(reference)

    def open(self, request: Request) -> Stream:
        from loadbench_backends.factory.stream import FactoryStream

        return FactoryStream(request)

    def stage_costs(self, request: Request) -> Mapping[str, float]:
        from loadbench_backends.factory.costs import transform_costs

        return transform_costs(request)
