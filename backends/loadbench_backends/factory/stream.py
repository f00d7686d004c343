"""Rebuild the user's DataLoader with other settings, around the same dataset and sampler."""

from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from typing import Any, cast

from torch import distributed
from torch.utils.data import DataLoader, Dataset, IterableDataset

from loadbench.backend import Batch, LoadbenchError, Request
from loadbench.backend.internal import Factory, load_function
from loadbench.backend.torch_loader import LoaderStream


def own_loader(reference: str) -> tuple["DataLoader[Any]", bool]:
    """The loader, and whether the factory gave it. A bare dataset gets the usual one."""
    made = _made_by(load_function(reference))
    if isinstance(made, DataLoader):
        return made, True
    if not isinstance(made, Dataset) and not (
        hasattr(made, "__getitem__") and hasattr(made, "__len__")
    ):
        raise LoadbenchError(
            f"{reference} returned a {type(made).__name__}. Return a torch Dataset or a DataLoader."
        )
    if hasattr(made, "__len__") and not isinstance(made, IterableDataset) and not len(made):
        raise LoadbenchError(f"{reference} returned an empty dataset. Check its path.")
    return DataLoader(made, 64, shuffle=not isinstance(made, IterableDataset)), False


def _made_by(factory: Callable[[], Any]) -> Any:
    try:
        return factory()
    except (ValueError, RuntimeError) as error:
        if "process group has not been initialized" not in str(error):
            raise
    # A DistributedSampler needs a group, even where this process works alone.
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    return factory()


def rebuilt(
    own: "DataLoader[Any]", batch_size: int | None = None, **arguments: Any
) -> "DataLoader[Any]":
    """A loader that never ends, and so never restarts its workers."""
    arguments = {"collate_fn": own.collate_fn, "worker_init_fn": own.worker_init_fn} | arguments
    if arguments.get("num_workers"):
        arguments["multiprocessing_context"] = own.multiprocessing_context
    size = own.batch_size and (batch_size or own.batch_size)
    if isinstance(own.dataset, IterableDataset):
        return DataLoader(_EndlessDataset(own.dataset), size, **arguments)
    if own.batch_sampler is not None and not own.batch_size:
        return DataLoader(
            own.dataset, batch_sampler=cast(Any, _Endless(own.batch_sampler)), **arguments
        )
    return DataLoader(own.dataset, size, sampler=_Endless(own.sampler), **arguments)


class _Endless:
    def __init__(self, source: Iterable[Any]) -> None:
        self._source = source

    def __iter__(self) -> Iterator[Any]:
        for epoch in count():
            getattr(self._source, "set_epoch", int)(epoch)
            items = iter(self._source)
            if not (first := list(islice(items, 1))):
                return  # This worker has no share.
            yield from first
            yield from items


class _EndlessDataset(_Endless, IterableDataset[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source,)

    def __getattr__(self, name: str) -> Any:
        """A `worker_init_fn` reaches the dataset through `get_worker_info`."""
        return getattr(object.__getattribute__(self, "_source"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_source":
            object.__setattr__(self, name, value)
        else:
            setattr(self._source, name, value)


class FactoryStream(LoaderStream):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        own, _ = own_loader(cast(Factory, request.data).reference)
        self._loader = rebuilt(own, request.batch_size, **self.arguments)

    def batches(self, epoch: int) -> Iterator[Batch]:
        return self.start(self._loader)
