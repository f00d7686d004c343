"""One request to a server: its client, its bounded retries, and its failure in plain words."""

import logging
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any, TypeVar

from loadbench.util.errors import LoadbenchError, UsageError
from loadbench.util.redact import redacted

# The pauses double, and add up to about 8 s: enough to ride out a server's restart or throttling.
ATTEMPTS, FIRST_PAUSE_S = 6, 0.25
SILENCE_S = 15
# botocore would allow 10, whatever the number of readers.
CONNECTIONS = 100
WEB = ("http", "https")

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_NOT_FOUND, _DENIED = (404, 410), (401, 403)
_DROPPED = "the connection was dropped"

Answer = TypeVar("Answer")

# By process, as a client's connections and event loop do not survive a fork.
_clients: dict[tuple[int, str], Any] = {}
_lock = threading.Lock()


class RefusedError(UsageError):
    """The server will not give a file. Many do not tell a missing one from a forbidden one."""


def request(root: str, name: str, call: Callable[[Any], Answer]) -> Answer:
    """Call with the file system of the server `root`. Errors speak of `name`."""
    for attempt in range(ATTEMPTS):
        if attempt:
            time.sleep(FIRST_PAUSE_S * 2 ** (attempt - 1) * random.SystemRandom().uniform(0.8, 1.2))
        try:
            return call(_client(root, name))
        except LoadbenchError:
            raise
        except Exception as error:
            failure = _failure(error, name)
        # Raised out here, so that it has no link to the library's error, which quotes the URL.
        if isinstance(failure, LoadbenchError):
            raise failure
    raise LoadbenchError(
        f"{name} could not be read in {ATTEMPTS} tries: {failure}. "
        "Check the network and the server."
    )


def _client(root: str, name: str) -> Any:
    key = (os.getpid(), root)
    if key not in _clients:
        with _lock:
            _clients[key] = _clients.get(key) or _connect(root, name)
    return _clients[key]


def _connect(root: str, name: str) -> Any:
    import fsspec

    scheme = root.partition(":")[0]
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        fix = f"Install loadbench's `{_EXTRAS[scheme]}` extra" if scheme in _EXTRAS else error
        raise LoadbenchError(f"{name} needs a library that is not installed. {fix}.") from None
    except ValueError:
        raise UsageError(
            f"fsspec knows no scheme {scheme!r}, as in {name}. Give an s3, gs or https URL."
        ) from None
    # The user's own fsspec settings win over these.
    own = fsspec.config.conf.get(scheme, {})
    options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False}
    if scheme in WEB:
        import aiohttp

        logging.getLogger("fsspec.http").addFilter(_redact)
        timeout = aiohttp.ClientTimeout(sock_connect=SILENCE_S, sock_read=SILENCE_S)
        session = {"timeout": timeout, "trust_env": True} | own.get("client_kwargs", {})
        # Encoding a signed URL again would spoil its signature.
        options |= {"encoded": True, "simple_links": False, "client_kwargs": session}
    elif _EXTRAS.get(scheme) == "s3":
        limits = {"max_pool_connections": CONNECTIONS, "retries": {"total_max_attempts": 1}}
        options["config_kwargs"] = limits | own.get("config_kwargs", {})
    client = fsspec.url_to_fs(root, **options)[0]
    if _EXTRAS.get(scheme) == "s3":
        client.retries = 1  # Or its tries would multiply ours.
        client.connect()  # Threads that each found no session would each replace the other's.
    return client


def _redact(record: logging.LogRecord) -> bool:
    record.msg, record.args, record.exc_info = redacted(record.getMessage()), (), None
    return True


def _failure(error: Exception, name: str) -> LoadbenchError | str:
    """The error to raise; or, if another try may work, what went wrong."""
    chain = list(_causes(error))
    root, kinds = chain[-1], " ".join(type(each).__name__ for each in chain)
    if "Credential" in kinds:
        return UsageError(
            f"no credentials were found for {name}. Set them as for the provider's own tools, "
            "or for a public S3 bucket set FSSPEC_S3_ANON=true."
        )
    if "Certificate" in kinds or "SSLCert" in kinds:
        return LoadbenchError(
            f"the certificate of {name} is not trusted. Name its authority in SSL_CERT_FILE."
        )
    if type(root).__module__ == "aiohttp.http_exceptions":  # Its 400s are not the server's.
        return _DROPPED
    status = next(filter(None, map(_status, reversed(chain))), None)
    if isinstance(root, FileNotFoundError) or status in _NOT_FOUND:
        return RefusedError(f"{name} does not exist (404). Check the URL.")
    if isinstance(root, PermissionError) or status in _DENIED:
        return RefusedError(
            f"access to {name} is denied ({status or 403}). "
            "Check the URL, the credentials, and that a signature has not expired."
        )
    if status:
        phrase = next((f" {each.phrase}" for each in HTTPStatus if each == status), "")
        answer = f"the server answered {status}{phrase}"
        if status >= 500 or status in (408, 429):
            return answer
        return RefusedError(f"cannot read {name}: {answer}. Check the URL.")
    if "Timeout" in kinds:
        return "the server did not answer in time"
    if re.search("Connector|EndpointConnection|ConnectionRefused", kinds):
        return "no connection could be made"
    if re.search("Connection|Payload|Disconnected|Incomplete|ClientOS|Stream|Proxy", kinds):
        return _DROPPED
    return LoadbenchError(f"cannot read {name}: {type(root).__name__}: {redacted(str(root))}")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    """The HTTP status, wherever aiohttp, botocore or gcsfs keeps it."""
    if isinstance(response := getattr(error, "response", None), dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    elif str(error).startswith("Forbidden"):
        status = 403
    else:
        status = getattr(error, "status", None) or getattr(error, "code", None)
    return status if isinstance(status, int) and status >= 300 else None
