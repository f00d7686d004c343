"""Hear of what a script does with torch: its DataLoaders, optimizers and backward passes."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from types import FrameType
from typing import Any, Protocol

from loadbench.profile.importing import after_import


class Listener(Protocol):
    def loader_made(self, loader: Any, caller: FrameType) -> None: ...

    def pass_asked_for(self, loader: Any) -> Iterator[Any]:
        """Return the iterator that the script is to get from `iter(loader)`."""

    def optimizer_made(self) -> None: ...

    def backward_called(self) -> None: ...


class _Inside(threading.local):
    depth = 0


_inside = _Inside()


class unheard:
    """In this block the thread's calls go straight to torch, so that our own loaders can run."""

    def __enter__(self) -> None:
        _inside.depth += 1

    def __exit__(self, *exception: object) -> None:
        _inside.depth -= 1


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Tell the listener what this process does in the block. Forked workers tell it nothing."""
    with ExitStack() as undo, after_import("torch", lambda: _patch_torch(listener, undo)):
        yield


def _patch_torch(listener: Listener, undo: ExitStack) -> None:
    import torch
    from torch.utils.data import DataLoader

    pid = os.getpid()

    def is_heard() -> bool:
        return not _inside.depth and os.getpid() == pid

    def replace(owner: Any, name: str, replacement: Callable[..., Any]) -> Any:
        original = getattr(owner, name)
        setattr(owner, name, wraps(original)(replacement))  # Lightning reads the signatures.
        undo.callback(setattr, owner, name, original)
        return original

    def make_loader(loader: Any, *args: Any, **kwargs: Any) -> None:
        stock_make_loader(loader, *args, **kwargs)
        if is_heard():
            listener.loader_made(loader, sys._getframe(1))

    def iterate(loader: Any) -> Any:
        if not is_heard():
            return stock_iterate(loader)
        return listener.pass_asked_for(loader)

    def make_optimizer(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        stock_make_optimizer(optimizer, *args, **kwargs)
        if is_heard():
            listener.optimizer_made()

    def backward(*args: Any, **kwargs: Any) -> Any:
        if is_heard():
            listener.backward_called()
        return stock_backward(*args, **kwargs)

    stock_make_loader = replace(DataLoader, "__init__", make_loader)
    stock_iterate = replace(DataLoader, "__iter__", iterate)
    stock_make_optimizer = replace(torch.optim.Optimizer, "__init__", make_optimizer)
    stock_backward = replace(torch.autograd, "backward", backward)


def stock_iterator(loader: Any) -> Iterator[Any]:
    """Start a pass as DataLoader itself does. A subclass's `__iter__` is already running."""
    with unheard():
        batches: Iterator[Any] = sys.modules["torch"].utils.data.DataLoader.__iter__(loader)
    return batches
