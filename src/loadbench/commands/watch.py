"""`loadbench.watch`: measure the user's own training loop, and say what limits it."""

import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import wraps
from pathlib import Path
from typing import Any, Generic, TypeVar

import loadbench.report.watch as wording
from loadbench.profile.timeline import Pace, Timeline
from loadbench.profile.watched import as_results, watched_fixes
from loadbench.util.accelerate import preparation_in
from loadbench.util.errors import LoadbenchError
from loadbench.util.files import locked

AnyBatch = TypeVar("AnyBatch")


def watch(loader: Iterable[AnyBatch], *, quiet: bool = False) -> "Watched[AnyBatch]":
    """Measure how long a training loop waits for its data.

    After each pass, a verdict goes to standard error: from rank 0, and from any other rank that
    is held up. On CUDA the times are the GPU's own, and nothing is synchronised. There the
    verdict also tells whether the GPU idles while the loop's body runs.

    Args:
        loader: Any iterable of batches, such as a DataLoader.
        quiet: Print no verdict.

    Returns:
        A stand-in for the loader, with the same batches, length and attributes. It also has the
        methods `figures` and `save`. Lightning and accelerate treat a watched DataLoader as they
        would the loader itself, and it stays watched. A pickled copy starts its figures afresh.

    Example:
        loader = loadbench.watch(loader)
        for images, labels in loader:
            train_step(images, labels)
    """
    torch_data = sys.modules.get("torch.utils.data")
    if torch_data and isinstance(loader, torch_data.DataLoader):
        return _watch_data_loader(loader, quiet)
    return Watched(loader, quiet)


class Watched(Generic[AnyBatch]):
    """The stand-in for a loader that `watch` returns. Its figures cover every pass so far."""

    __slots__ = ("__weakref__", "_loader", "_quiet", "_timeline")

    def __init__(self, loader: Iterable[AnyBatch], quiet: bool) -> None:
        self._loader = loader
        self._quiet = quiet
        self._timeline = Timeline()

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        # Or `if loader:` would ask for a length, which some loaders lack.
        return True

    def __getattr__(self, name: str) -> Any:
        # `self._loader` would recurse for ever in a copy whose slots are not yet filled.
        loader = object.__getattribute__(self, "_loader")
        return getattr(loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Watched.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self._loader, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _watch_again, (self._loader, self._quiet)

    def __iter__(self) -> Iterator[AnyBatch]:
        try:
            yield from self._timeline.time_pass(self._loader)
        except GeneratorExit:  # The loop broke early.
            self._print_verdict()
            raise
        self._print_verdict()

    def figures(self) -> dict[str, float]:
        """Summarise the loop so far in plain numbers, for any logger.

        It never waits for the device, so steps that the device has not finished are not counted.
        The first step of each pass counts only as an epoch start.

        Returns:
            An empty dict until a pass's second step has ended, and then these keys.

            steps: The number of steps counted.
            images_per_s: The loop's throughput.
            ceiling_images_per_s: What that would be with no waiting for data.
            wait_share: The share of the time, from 0 to 1, in which the device waits for data.
            epoch_start_s: The mean wait for a pass's first batch.
            epoch_start_share: The share of the whole run that those waits take.

            After about three seconds on a GPU, three more keys split up the time that is not
            spent waiting for data.

            kernel_share: The GPU runs kernels.
            copy_share: It is idle for the batch's copy, as estimated from one timed copy.
            host_share: It is idle while the host launches kernels or does other work.

        Example:
            for name, value in loader.figures().items():
                writer.add_scalar(f"loader/{name}", value, epoch)
        """
        figures = self._timeline.figures()
        if figures is None:
            return {}
        return {name: value for name, value in asdict(figures).items() if value is not None}

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the results.json that `loadbench report` and `loadbench compare` read.

        It first waits for the device to finish its steps.

        Args:
            folder: Where to write; it is made if need be. Ranks other than 0 write to its
                subfolder `rank-N`.
            overwrite: Replace any results that are already there.

        Raises:
            LoadbenchError: If fewer than two steps were taken, results are in the way, or another
                run is writing to the folder.

        Example:
            loader.save("results/before")
        """
        # This loads pydantic, which a loop that saves nothing should not wait for.
        from loadbench.schema import results

        self._timeline.count_finished_steps(wait=True)
        figures = self._timeline.figures()
        if figures is None:
            raise LoadbenchError("there is nothing to save yet. Take at least two steps first.")
        folder = Path(folder)
        if rank := _rank():
            folder /= f"rank-{rank}"
        fixes = watched_fixes(self._timeline, figures, self._loader)
        run = as_results(
            self._timeline,
            figures,
            self._loader,
            model_label=wording.MODEL_LABEL,
            label=wording.loader_label,
            findings=wording.findings(figures, fixes),
        )
        with locked(folder, wait=False):
            if (folder / results.RESULTS_FILE).exists() and not overwrite:
                raise LoadbenchError(
                    f"{folder} already holds results. Choose another, or pass overwrite=True."
                )
            results.save(run, folder)

    def _print_verdict(self) -> None:
        if self._quiet:
            return
        figures = self._timeline.figures()
        if figures is None:
            return
        rank = _rank()
        if rank == 0 or figures.pace is not Pace.COMPUTE or figures.stalls_at_epoch_starts:
            on_gpu = self._timeline.activity is not None
            fixes = watched_fixes(self._timeline, figures, self._loader)
            print(wording.verdict_line(figures, fixes, rank, on_gpu), file=sys.stderr)


class _WatchedDataLoader(Watched[AnyBatch]):
    """Passes for the DataLoader that it watches, since frameworks shard nothing else."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._loader)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Have accelerate prepare the loader inside, so that the result is still watched."""
        preparation = preparation_in(sys._getframe(1))
        if preparation is None:
            return bool(getattr(self._loader, "_is_accelerate_prepared", False))
        accelerator = preparation.accelerator
        self._loader = accelerator.prepare_data_loader(self._loader, preparation.device_placement)
        return True


def _watch_data_loader(loader: Iterable[AnyBatch], quiet: bool) -> Watched[AnyBatch]:
    """Make a stand-in whose class, when called, makes a new loader that adds to the same figures.

    That is how Lightning rebuilds a loader with a sampler for each rank.
    """
    loader_class = type(loader)
    timeline = Timeline()

    class Rebuildable(_WatchedDataLoader[Any]):
        __slots__ = ()

        # Lightning reads the signature.
        @wraps(loader_class.__init__)  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self.stand_in_for(loader_class(*args, **kwargs))

        def stand_in_for(self, wrapped: Iterable[Any]) -> None:
            self._loader = wrapped
            self._quiet = quiet
            self._timeline = timeline

    watched: Rebuildable = Rebuildable.__new__(Rebuildable)
    watched.stand_in_for(loader)
    return watched


def _watch_again(loader: Iterable[AnyBatch], quiet: bool) -> Watched[AnyBatch]:
    return watch(loader, quiet=quiet)


def _rank() -> int:
    """Return this process's rank, without loading torch."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return int(os.environ.get("RANK", "0"))
