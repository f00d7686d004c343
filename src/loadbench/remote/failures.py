"""Say in plain words why a request failed, and whether another try may work."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus
from http.client import responses
from importlib import import_module

from loadbench.util.errors import LoadbenchError, UsageError
from loadbench.util.redact import redacted

# The exception types for each kind of failure. They are given by name because most of these
# libraries are optional, and slow to import. One that raised an error is already loaded.
NO_CREDENTIALS = (
    "botocore.exceptions.NoCredentialsError",
    "botocore.exceptions.PartialCredentialsError",
    "botocore.exceptions.CredentialRetrievalError",
    "botocore.exceptions.UnknownCredentialError",
    "google.auth.exceptions.DefaultCredentialsError",
)
BAD_CERTIFICATE = ("ssl.SSLCertVerificationError",)
GARBLED_ANSWER = ("aiohttp.http_exceptions.HttpProcessingError",)
TIMED_OUT = (
    "builtins.TimeoutError",
    "asyncio.TimeoutError",  # A type of its own before Python 3.11.
    "botocore.exceptions.ConnectTimeoutError",
    "botocore.exceptions.ReadTimeoutError",
    "requests.exceptions.Timeout",
)
NO_CONNECTION = (
    "builtins.ConnectionRefusedError",
    "aiohttp.ClientConnectorError",
    "botocore.exceptions.EndpointConnectionError",
)
DROPPED = (
    "builtins.ConnectionError",
    "asyncio.IncompleteReadError",
    "http.client.IncompleteRead",
    "aiohttp.ClientConnectionError",
    "aiohttp.ClientPayloadError",
    "botocore.exceptions.ConnectionClosedError",
    "botocore.exceptions.IncompleteReadError",
    "botocore.exceptions.ProxyConnectionError",
    "botocore.exceptions.ResponseStreamingError",
    "requests.exceptions.ConnectionError",
)

_MISSING_STATUSES = (HTTPStatus.NOT_FOUND, HTTPStatus.GONE)
_DENIED_STATUSES = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_BUSY_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class RefusedError(UsageError):
    """The server will not give a file. Many do not tell a missing one from a forbidden one."""


@dataclass(frozen=True)
class Transient:
    """A failure after which another try may work."""

    reason: str


_CONNECTION_DROPPED = Transient("the connection was dropped")


def diagnose(error: Exception, name: str) -> LoadbenchError | Transient:
    """Turn a library's error about the file `name` into ours, or into a reason to try again."""
    chain = _cause_chain(error)
    root_cause = chain[-1]
    if _includes(chain, NO_CREDENTIALS):
        return UsageError(
            f"no credentials were found for {name}. Set them as for the provider's own tools, "
            "or for a public S3 bucket set FSSPEC_S3_ANON=true."
        )
    if _includes(chain, BAD_CERTIFICATE):
        return LoadbenchError(
            f"the certificate of {name} is not trusted. Name its authority in SSL_CERT_FILE."
        )
    # aiohttp gives these the status 400, which the server never sent.
    if _includes([root_cause], GARBLED_ANSWER):
        return _CONNECTION_DROPPED
    if answer := _diagnose_answer(chain, name):
        return answer
    if _includes(chain, TIMED_OUT):
        return Transient("the server did not answer in time")
    if _includes(chain, NO_CONNECTION):
        return Transient("no connection could be made")
    if _includes(chain, DROPPED):
        return _CONNECTION_DROPPED
    detail = redacted(str(root_cause))
    return LoadbenchError(f"cannot read {name}: {type(root_cause).__name__}: {detail}")


def _diagnose_answer(chain: Sequence[BaseException], name: str) -> RefusedError | Transient | None:
    """Explain the server's answer. Return None if it gave none."""
    root_cause = chain[-1]
    status = _error_status(chain)
    if isinstance(root_cause, FileNotFoundError) or status in _MISSING_STATUSES:
        return RefusedError(f"{name} does not exist (404). Check the URL.")
    if isinstance(root_cause, PermissionError) or status in _DENIED_STATUSES:
        return RefusedError(
            f"access to {name} is denied ({status or 403}). "
            "Check the URL, the credentials, and that a signature has not expired."
        )
    if status is None:
        return None
    answer = f"the server answered {status}"
    if status in responses:
        answer += f" {responses[status]}"
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in _BUSY_STATUSES:
        return Transient(answer)
    return RefusedError(f"cannot read {name}: {answer}. Check the URL.")


def _cause_chain(error: BaseException) -> list[BaseException]:
    """List the error, the one that it was raised from, and so on."""
    chain = [error]
    while cause := chain[-1].__cause__:
        chain.append(cause)
    return chain


def _includes(errors: Sequence[BaseException], type_names: Sequence[str]) -> bool:
    """Tell whether any of the errors has one of the named types."""
    types = []
    for type_name in type_names:
        module, _, attribute = type_name.rpartition(".")
        if module in sys.modules:
            types.append(getattr(import_module(module), attribute))
    return any(isinstance(error, tuple(types)) for error in errors)


def _error_status(chain: Sequence[BaseException]) -> int | None:
    """Find the HTTP status nearest to the root cause, unless it is one of success."""
    for error in reversed(chain):
        status = _status_of(error)
        if isinstance(status, int) and status >= HTTPStatus.MULTIPLE_CHOICES:
            return status
    return None


def _status_of(error: BaseException) -> object:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # From botocore.
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    # gcsfs raises a plain OSError for a 403, so only the text tells.
    if isinstance(error, OSError) and str(error).startswith("Forbidden"):
        return 403
    # aiohttp uses the first name, and gcsfs the second.
    return getattr(error, "status", None) or getattr(error, "code", None)
