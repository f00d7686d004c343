"""The knobs of torch's DataLoader, and the memory that they cost. This does not load torch."""

from loadbench.backend import Knob, Request

PREFETCH_FACTOR = Knob(help="Batches that each worker loads ahead", default=2)
PERSISTENT_WORKERS = Knob(help="Keep the workers between epochs", default=False)


def data_loader_bytes(request: Request) -> int:
    """Compute the shared memory of a DataLoader with a full queue, and one batch in use."""
    if not request.workers:
        return 0
    batches_per_worker = int(request.options["prefetch_factor"])
    if request.pin_memory:
        # The pinning thread takes each batch out of shared memory as soon as it arrives.
        batches_per_worker = 1
    return (request.workers * batches_per_worker + 1) * request.batch_bytes
