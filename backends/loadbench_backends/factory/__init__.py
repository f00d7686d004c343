"""The user's own Dataset or DataLoader, with the loader's settings swept around it."""

from collections.abc import Mapping
from typing import Any, ClassVar

from loadbench.backend import Backend, Knob, Request, Stream


class FactoryBackend(Backend):
    formats = ("factory",)
    min_workers = 0
    knobs: ClassVar = {
        "prefetch_factor": Knob(help="Batches that each worker loads ahead", default=2),
        "persistent_workers": Knob(help="Keep the workers between epochs", default=False),
    }

    def examine(self, reference: str) -> dict[str, Any]:
        from loadbench_backends.factory.examine import examine

        return examine(reference)

    def open(self, request: Request) -> Stream:
        from loadbench_backends.factory.stream import FactoryStream

        return FactoryStream(request)

    def stage_costs(self, request: Request) -> Mapping[str, float]:
        from loadbench_backends.factory.examine import transform_costs

        return transform_costs(request)
