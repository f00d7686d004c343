"""`loadbench verify`, which fails on a mismatch."""

from loadbench.util.errors import LoadbenchError
from loadbench.verify.backends import verify
from loadbench.verify.findings import Verification

__all__ = ["require_a_match", "verify"]


def require_a_match(result: Verification) -> None:
    failed = [finding.label for finding in result.backends if finding.mismatches]
    if failed:
        raise LoadbenchError(f"not the same as the stock pipeline: {', '.join(failed)}.")
