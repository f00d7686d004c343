"""The user's own Dataset or DataLoader in the place of DATA."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from loadbench.data.factory import Factory
from loadbench.data.splits import Split
from loadbench.planning.workload import Workload
from loadbench.schema.data import DataInfo, Format


@dataclass(frozen=True)
class FactoryOrigin:
    """It offers what `Origin` does."""

    data: Factory
    unread_note = ()
    split = "train"

    @property
    def formats(self) -> set[Format]:
        return {"factory"}

    own_formats = formats

    def size_bytes(self) -> int:
        return 0

    def prepare(
        self, formats: Collection[Format], *, limit: int, seed: int, scratch: Path | None
    ) -> Workload:
        data, info = cast(Split, self.data), DataInfo.opaque(self.data.reference, len(self.data))
        return Workload({"factory": data}, data, info, {})
