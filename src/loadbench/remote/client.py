"""Make one request to a server, with a bounded number of tries."""

import logging
import os
import random
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from loadbench.remote.failures import diagnose
from loadbench.util.errors import LoadbenchError, UsageError
from loadbench.util.redact import redacted

# The pauses double, and add up to about 8 s: enough to ride out a server's restart or throttling.
ATTEMPTS = 6
FIRST_PAUSE_S = 0.25
# Each pause varies by this share, so that readers that failed together do not return together.
PAUSE_JITTER = 0.2
# A web server that sends nothing for this long is asked again.
SILENCE_S = 15
# botocore would allow 10, whatever the number of readers.
S3_CONNECTIONS = 100

WEB_SCHEMES = ("http", "https")
_S3_SCHEMES = ("s3", "s3a")
_EXTRA_FOR_SCHEME = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}

Result = TypeVar("Result")

# By process id and server, as a client's connections and event loop do not survive a fork.
_clients: dict[tuple[int, str], Any] = {}
_clients_lock = threading.Lock()


def request(server: str, name: str, call: Callable[[Any], Result]) -> Result:
    """Run `call` on the server's fsspec file system, and again after a passing failure.

    `server` is a URL with no path, and may hold a password. Errors speak only of `name`.
    """
    for attempt in range(ATTEMPTS):
        if attempt > 0:
            time.sleep(_pause_s(attempt))
        try:
            return call(_client(server, name))
        except LoadbenchError:
            raise
        except Exception as error:
            failure = diagnose(error, name)
        # Raised out here, so that it has no link to the library's error, which quotes the URL.
        if isinstance(failure, LoadbenchError):
            raise failure
        reason = failure.reason
    raise LoadbenchError(
        f"{name} could not be read in {ATTEMPTS} tries: {reason}. Check the network and the server."
    )


def _pause_s(failures: int) -> float:
    # The global generator is the user's, and may have one seed in every process.
    jitter = random.SystemRandom().uniform(1 - PAUSE_JITTER, 1 + PAUSE_JITTER)
    return FIRST_PAUSE_S * 2.0 ** (failures - 1) * jitter


def _client(server: str, name: str) -> Any:
    key = (os.getpid(), server)
    if key not in _clients:
        with _clients_lock:
            if key not in _clients:  # Another thread may have connected meanwhile.
                _clients[key] = _connect(server, name)
    return _clients[key]


def _connect(server: str, name: str) -> Any:
    import fsspec

    scheme = server.partition(":")[0]
    _check_scheme(scheme, name)
    # The user's own fsspec settings win over ours.
    user_options = fsspec.config.conf.get(scheme, {})
    options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False}
    if scheme in WEB_SCHEMES:
        logging.getLogger("fsspec.http").addFilter(_redact_log)
        options |= _web_options(user_options)
    elif scheme in _S3_SCHEMES:
        options |= _s3_options(user_options)
    client, _ = fsspec.url_to_fs(server, **options)
    if scheme in _S3_SCHEMES:
        client.retries = 1  # Or its tries would multiply ours.
        client.connect()  # Threads that each found no session would each replace the other's.
    return client


def _check_scheme(scheme: str, name: str) -> None:
    import fsspec

    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        fix = str(error)
        if scheme in _EXTRA_FOR_SCHEME:
            fix = f"Install loadbench's `{_EXTRA_FOR_SCHEME[scheme]}` extra"
        raise LoadbenchError(f"{name} needs a library that is not installed. {fix}.") from None
    except ValueError:
        raise UsageError(
            f"fsspec knows no scheme {scheme!r}, as in {name}. Give an s3, gs or https URL."
        ) from None


def _web_options(user_options: Mapping[str, Any]) -> dict[str, Any]:
    import aiohttp

    timeout = aiohttp.ClientTimeout(sock_connect=SILENCE_S, sock_read=SILENCE_S)
    session = {"timeout": timeout, "trust_env": True}
    return {
        "encoded": True,  # Encoding a signed URL again would spoil its signature.
        "simple_links": False,
        "client_kwargs": session | user_options.get("client_kwargs", {}),
    }


def _s3_options(user_options: Mapping[str, Any]) -> dict[str, Any]:
    limits = {"max_pool_connections": S3_CONNECTIONS, "retries": {"total_max_attempts": 1}}
    return {"config_kwargs": limits | user_options.get("config_kwargs", {})}


def _redact_log(record: logging.LogRecord) -> bool:
    """Take the secrets out of a log record, as fsspec logs whole URLs."""
    record.msg = redacted(record.getMessage())
    record.args = ()
    record.exc_info = None
    return True
