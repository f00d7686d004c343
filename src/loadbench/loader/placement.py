"""Find the device and the rank that a loader delivers to."""

import os

import torch

from loadbench.util.errors import LoadbenchError, UsageError


def resolve_device(asked: str | torch.device) -> torch.device:
    """Give a CUDA device its index, so that the backend's threads all use the same one."""
    device = torch.device(asked)
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise LoadbenchError(
            f"device is {asked!r}, and torch finds no CUDA device. Check the driver."
        )
    if device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def group_ranks() -> tuple[int, int] | None:
    """Return this process's rank and the number of ranks, once torch.distributed has them."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def resolve_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Check the user's rank and number of ranks, or find them if neither is given."""
    if rank is None and world_size is None:
        # torchrun sets these before the process group exists.
        launched = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
        return group_ranks() or launched
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise UsageError(
            f"rank is {rank} and world_size is {world_size}. Give both, "
            "with the rank below the size."
        )
    return int(rank), int(world_size)
