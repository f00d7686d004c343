"""Keep credentials and signatures out of whatever is stored or shown."""

import re
from collections.abc import Mapping
from typing import Any

MARK = "REDACTED"

# A password may hold a slash, so after a colon that starts no port, all up to an @ is one.
# A URL that was taken for a path has lost one of its slashes.
_USER = re.compile(
    r"(?:(?<=://)|(?<=http:/)|(?<=https:/))(?:[^/?\s]*|[^/?:@\s]*:(?!\d+/)[^?@\s]*)@"
)
# In a bucket's URL, a ? with no = after it is a wildcard.
_QUERY = re.compile(r"(https?:/[^?]*|://[^?]*(?=\?\S*=))\?\S*", re.IGNORECASE)


def is_url(path: str) -> bool:
    return "://" in path


def redacted(text: str) -> str:
    """The text, with a mark in place of each URL's user, password and query."""
    return _QUERY.sub(rf"\1?{MARK}", _USER.sub(f"{MARK}@", text))


def redacted_config(config: Mapping[str, Any]) -> dict[str, Any]:
    return {**config, **({"data": list(map(redacted, config["data"]))} if "data" in config else {})}
