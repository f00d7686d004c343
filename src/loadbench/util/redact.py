"""Keep credentials and signatures out of whatever is stored or shown."""

import re
from collections.abc import Mapping
from typing import Any

MARK = "REDACTED"

_USER = re.compile(
    r"""
    (?: (?<=://) | (?<=http:/) | (?<=https:/) )  # A URL that was taken for a path lost a slash.
    (?:
        [^/?\s]*                                 # A user, with or without a password.
      | [^/?:@\s]* : (?!\d+/) [^?@\s]*           # A password with a slash, but not a port.
    )
    @
    """,
    re.VERBOSE,
)
_QUERY = re.compile(
    r"""
    (
        https?:/ [^?]*
      | :// [^?]* (?=\?\S*=)  # In a bucket's URL, a ? with no = after it is a wildcard.
    )
    \? \S*
    """,
    re.VERBOSE | re.IGNORECASE,
)


def is_url(path: str) -> bool:
    return "://" in path


def redacted(text: str) -> str:
    """Put a mark in place of the user, password and query of each URL in the text."""
    without_users = _USER.sub(f"{MARK}@", text)
    return _QUERY.sub(rf"\1?{MARK}", without_users)


def redacted_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a run's settings, with the URLs of its data redacted."""
    copy = dict(config)
    if "data" in copy:
        copy["data"] = [redacted(path) for path in copy["data"]]
    return copy
