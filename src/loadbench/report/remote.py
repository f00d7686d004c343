"""What the report says of data at a URL."""

from collections.abc import Iterator

from loadbench.report import phrases
from loadbench.report.blocks import Block, Paragraph, Table
from loadbench.report.document import Advice
from loadbench.util.formatting import count, duration, figure, size


def answer(advice: Advice) -> Iterator[Block]:
    if not (remote := advice.remote) or not (best := advice.best):
        return
    parts = [
        f"The server answers in {figure(1000 * remote.latency_s, 2)} ms and gives "
        f"{size(remote.bandwidth_bytes_per_s)}/s (measured); this setting reads "
        f"{size(best.images_per_s * advice.data.bytes_per_image)}/s."
    ]
    if best.limit == "latency":
        readers = best.options.get("readers")
        more = max([int(readers or 0), *remote.supply_by_readers])
        parts.append(f"Try --set readers={2 * more}." if readers else "Try more workers, or turbo.")
    elif remote.enough_readers:
        parts.append(f"More than {count(remote.enough_readers, 'read')} in flight gained little.")
    if copy := remote.local_copy:
        parts.append(
            f"A local copy would pay: {figure(copy.images_per_s, 2)} images/s, for "
            f"{size(advice.data.size_bytes)} of disk and {duration(copy.copy_s)} of copying, "
            f"repaid in {count(copy.repaid_epochs, 'epoch')} (predicted)."
        )
    else:
        parts.append("A local copy would not pay (predicted).")
    yield Paragraph(" ".join(parts))


def readers(advice: Advice) -> Iterator[Block]:
    if advice.remote and (supplies := advice.remote.supply_by_readers):
        yield Table(
            ["Reads in flight", "supply, images/s (measured)"],
            [[str(number), phrases.rate(supply)] for number, supply in supplies.items()],
        )
