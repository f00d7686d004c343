"""Any backend as a drop-in for a DataLoader."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from loadbench.backend import Batch, Stream
from loadbench.loader.device import copied, normalized, prefetched
from loadbench.schema.axes import Value
from loadbench.util.errors import LoadbenchError, UsageError

STATE_VERSION = 1

Augment = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


class Loader:
    """What `create_loader` returns. Each pass is a new epoch, unless `set_epoch` names one.

    Example:
        >>> with loadbench.create_loader("imagenet/") as loader:
        ...     for epoch in range(90):
        ...         for images, labels in loader:
        ...             train_step(images, labels)
    """

    def __init__(
        self,
        backend: str,
        stream: Stream,
        channels_last: bool,
        augment: Augment | None,
        prefetch: bool = True,
    ) -> None:
        self._backend = backend
        self._stream = stream
        self._request = stream.request
        self._channels_last = channels_last
        self._augment = augment
        self._prefetch = prefetch
        self._epoch = 0
        self._step = 0
        self._epoch_begun = False  # Once a pass has used the epoch, the next takes another.
        self._active_pass = object()

    @property
    def classes(self) -> list[str]:
        """The classes' names, in the order of their labels."""
        return list(self._request.data.classes)

    @property
    def batch_size(self) -> int:
        """The images in a batch, on each rank."""
        return self._request.batch_size

    @property
    def samples(self) -> int:
        """The images in the whole split, over all ranks."""
        return len(self._request.data)

    @property
    def dropped(self) -> int:
        """The samples that each training epoch leaves out, to keep the steps whole and equal."""
        return self._request.dropped

    def __len__(self) -> int:
        """Count this rank's batches in an epoch."""
        return math.ceil(len(self._request.own_range) / self.batch_size)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order and crops. A position just loaded for that epoch is kept.

        Args:
            epoch: The epoch's number, counted from 0.
        """
        epoch = operator.index(epoch)
        if self._epoch_begun or epoch != self._epoch:
            self._step = 0
        self._epoch = epoch
        self._epoch_begun = False

    def __iter__(self) -> Iterator[Batch]:
        if self._epoch_begun:
            self._epoch += 1
            self._step = 0
        self._epoch_begun = True
        self._active_pass = object()
        return self._batches(self._active_pass)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that was yielded.

        Returns:
            Plain values, the same on every rank, to save with a checkpoint.

        Example:
            >>> torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, path)
        """
        epoch = self._epoch
        step = self._step
        if step >= len(self):
            epoch += 1
            step = 0
        return {"version": STATE_VERSION, "epoch": epoch, "step": step, "order": self._order()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position, with the batches it would have had.

        Args:
            state: What `state_dict` returned.

        Raises:
            LoadbenchError: If it was saved mid-epoch by a loader that has another order.

        Example:
            >>> loader.load_state_dict(torch.load(path)["loader"])
        """
        if not {"version", "epoch", "step", "order"} <= state.keys():
            raise UsageError("this is not a loader's state. Give what its state_dict() returned.")
        if state["version"] > STATE_VERSION:
            raise UsageError(
                f"the state has version {state['version']}, which is newer. Upgrade loadbench."
            )
        if state["step"]:
            self._require_same_order(state["order"])
        self._epoch = state["epoch"]
        self._step = state["step"]
        self._epoch_begun = False

    def close(self) -> None:
        """Stop the workers. A later pass starts them again."""
        self._active_pass = object()
        self._stream.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _batches(self, this_pass: object) -> Iterator[Batch]:
        device = torch.device(self._request.device)
        batches = self._stream.resume(self._epoch, self._step)
        if self._prefetch:
            on_device = prefetched(batches, device, self._request.pin_memory)
        else:
            on_device = copied(batches, device)
        try:
            for images, labels in on_device:
                images = normalized(images, self._channels_last)
                self._step += 1
                if self._augment:
                    yield self._augment(images, labels)
                else:
                    yield images, labels
                if self._active_pass is not this_pass:
                    raise LoadbenchError(
                        "this pass was ended by a newer one, or by close(). Use one at a time."
                    )
        except BaseException:  # The loop broke early, or failed.
            if self._active_pass is this_pass:
                self._stream.close()
            raise

    def _order(self) -> dict[str, Value]:
        """Collect all that decides which samples a step has."""
        request = self._request
        return {
            "backend": self._backend,
            "data": request.data.fingerprint[:16],
            "seed": request.seed,
            "batch_size": request.batch_size,
            "world_size": request.world_size,
            "train": request.train,
            **self._stream.order_depends_on,
        }

    def _require_same_order(self, saved: Mapping[str, Value]) -> None:
        for key, value in self._order().items():
            if saved.get(key, value) != value:
                raise UsageError(
                    f"the state was saved mid-epoch with {key}={saved[key]!r}, and this loader "
                    f"has {value!r}. Use the same, or start the epoch again with set_epoch()."
                )
