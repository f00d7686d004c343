"""`loadbench.watch`."""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

from loadbench.profile.timeline import TOLERATED_WAIT, Block, CudaMarker, Timeline, current_marker
from loadbench.util.batches import samples_in
from loadbench.util.errors import LoadbenchError
from loadbench.util.formatting import duration, figure

AnyBatch = TypeVar("AnyBatch")


def watch(loader: Iterable[AnyBatch], *, quiet: bool = False) -> "Watched[AnyBatch]":
    """Measure the loop that iterates over `loader`.

    Unless `quiet`, a verdict goes to standard error after each pass: from rank 0, and from any
    other rank that waits for data.
    """
    return Watched(loader, quiet)


class Watched(Generic[AnyBatch]):
    """Stands in for the loader. Its figures cover every pass so far."""

    __slots__ = ("__weakref__", "_loader", "_on_cuda", "_quiet", "_timeline")

    def __init__(self, loader: Iterable[AnyBatch], quiet: bool) -> None:
        self._loader, self._quiet, self._timeline, self._on_cuda = loader, quiet, Timeline(), False

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self._loader, name, value)

    def __iter__(self) -> Iterator[AnyBatch]:
        marker, first = current_marker(), True
        self._on_cuda = isinstance(marker, CudaMarker)
        usual, asked = getattr(self._loader, "batch_size", None) or 1, marker.mark()
        batches = iter(self._loader)
        try:
            # The batch is popped from a list as it is yielded, so that nothing here refers to it.
            while (held := [next(batches, self)])[0] is not self:
                images, got = samples_in(held[0], usual), marker.mark()
                yield held.pop()  # type: ignore[misc]
                ended = marker.mark()
                self._timeline.add(marker, asked, got, ended, images, first)
                asked, first = ended, False
        except GeneratorExit:
            self._announce()
            raise
        self._announce()

    def figures(self) -> dict[str, float]:
        """Plain numbers, for any logger. Steps that the device has not finished are not counted.

        Empty until a pass's second step has ended: first steps count only as epoch starts.
        """
        self._timeline.settle(wait=False)
        steady, starts = sum(self._timeline.blocks, Block()), self._timeline.epoch_starts
        if not steady.busy_s:
            return {}
        return {
            "steps": steady.steps,
            "images_per_s": steady.images / (steady.wait_s + steady.busy_s),
            "ceiling_images_per_s": steady.images / steady.busy_s,
            "wait_share": steady.wait_s / (steady.wait_s + steady.busy_s),
            "epoch_start_s": starts.wait_s / starts.steps,
            "epoch_start_share": self._timeline.start_share,
        }

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a results file that `loadbench report` and `loadbench compare` read.

        Ranks other than 0 write to a subfolder, `rank-N`.
        """
        from loadbench.profile.stored import as_results
        from loadbench.schema import results

        self._timeline.settle(wait=True)
        if not self.figures():
            raise LoadbenchError("there is nothing to save yet. Take at least two steps first.")
        folder = Path(folder, f"rank-{rank}" if (rank := _rank()) else "")
        if (folder / results.RESULTS_FILE).exists() and not overwrite:
            raise LoadbenchError(
                f"{folder} already holds results. Choose another, or pass overwrite=True."
            )
        folder.mkdir(parents=True, exist_ok=True)
        results.save(as_results(self._timeline, self._loader, self._on_cuda), folder)

    def _announce(self) -> None:
        if self._quiet or not (found := self.figures()):
            return
        starved, late = (found[key] > TOLERATED_WAIT for key in ("wait_share", "epoch_start_share"))
        verdict = "input-bound" if starved else "compute-bound"
        if late and not starved:
            verdict = "stalled at epoch starts, and then compute-bound"
        if not (rank := _rank()) or starved or late:
            print(
                f"loadbench{f', rank {rank}' if rank else ''}: {verdict} at "
                f"{figure(found['images_per_s'])} images/s (measured). The device waits for data "
                f"{found['wait_share']:.0%} of the time within an epoch, and "
                f"{duration(found['epoch_start_s'])} at its start, which is "
                f"{found['epoch_start_share']:.0%} of the run.",
                file=sys.stderr,
            )


def _rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return int(os.environ.get("RANK", "0"))
