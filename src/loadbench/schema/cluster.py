"""What a run on several ranks adds to the results."""

from pydantic import PositiveFloat

from loadbench.schema.base import Frozen


class Member(Frozen):
    """Where one rank ran."""

    rank: int
    node: int
    """As torchrun counts them. In Kubernetes, a pod."""
    hostname: str = ""
    boot_id: str = ""
    """A digest, equal for containers that share a kernel."""
    visible_gpus: int = 0


class RankShare(Frozen):
    """The shares of a trial's time in which one rank was idle."""

    rank: int
    data_wait: float
    """Waiting for its own loader."""
    others_wait: float
    """Waiting for a rank whose batch came later."""
    step_s: float | None = None
    """Its own model's step, with no loader and no exchange."""


class AllReduce(Frozen):
    """How long the ranks take to sum a model's gradients, with no model running."""

    gradient_bytes: int
    buckets_bytes: tuple[int, ...]
    """DDP's default buckets, in the order in which they become ready."""
    latency_s: PositiveFloat
    """For a single number."""
    bucket_s: PositiveFloat
    """For the largest bucket."""
    gradient_s: PositiveFloat
    """For all the gradients at once."""
    library: str
    transports: tuple[str, ...] = ()
