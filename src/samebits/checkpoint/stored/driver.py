"""An fsspec driver that is safe beside a training job: it draws none of its random numbers, and works as it exits."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, TypeVar

from ...model.errors import UsageError
from ...model.installing import install_command
from .transfers import in_threads

T = TypeVar("T")
R = TypeVar("R")

PAUSE_SECONDS = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 16.0, 16.0)  # at most, before each further attempt
REQUESTS_AT_ONCE = 8

_REQUIREMENTS = {
    **dict.fromkeys(["s3", "s3a"], "s3fs"),
    **dict.fromkeys(["gs", "gcs"], "gcsfs"),
    **dict.fromkeys(["az", "abfs", "abfss"], "adlfs"),
}
# By name, since each library has classes of its own, and few of the libraries are installed.
_TRANSIENT_CLASSES = {
    *("ConnectionError", "TimeoutError", "IncompleteReadError"),
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    *("HTTPClientError", "ResponseParserError", "FlexibleChecksumError"),  # botocore
    *("ServiceRequestError", "ServiceResponseError"),  # azure
}
_TRANSIENT_STATUSES = {408, 429, *range(500, 600)} - {501, 505}
_TRANSIENT_S3_CODES = {
    *("BadDigest", "IncompleteBody", "OperationAborted", "XAmzContentSHA256Mismatch"),
    # botocore tries these again whatever their status, and we have turned its own attempts off.
    *("RequestTimeout", "RequestTimeoutException", "PriorRequestNotComplete", "SlowDown", "BandwidthLimitExceeded"),
    *("Throttling", "ThrottlingException", "ThrottledException", "RequestThrottled", "RequestThrottledException"),
    *("RequestLimitExceeded", "LimitExceededException", "TooManyRequestsException"),
}
_PACKAGES_THAT_DRAW = ("aiobotocore", "aiohttp", "azure", "botocore", "google.api_core", "google.auth", "urllib3")
_ENTROPY = random.SystemRandom()


class AbsentError(Exception):
    """The store works, and does not hold what was asked for."""


class Driver:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.protocol = url.partition("://")[0]
        kind = _import_driver(self.protocol)
        self._packages = (*_PACKAGES_THAT_DRAW, kind.__module__.partition(".")[0])
        self._modules_seen = 0
        self._requests_at_once = REQUESTS_AT_ONCE if kind.async_impl else 1  # the others may not be thread-safe
        # An instance of our own: the job may read its data through the cached one.
        settings = {**options, "skip_instance_cache": True, **({"loop": _loop(os.getpid())} if kind.async_impl else {})}
        self.files, self.root = self.retried(lambda: sys.modules["fsspec"].url_to_fs(url, **settings))

    def retried(self, request: Callable[[], R]) -> R:
        pauses = iter(PAUSE_SECONDS)
        while True:
            if self._modules_seen != len(sys.modules):  # drivers import more as they go
                modules_seen = len(sys.modules)
                _divert_random(self._packages)
                self._modules_seen = modules_seen
            try:
                return request()
            except Exception as error:
                pause = next(pauses, None)
                if pause is None or not _is_transient(error):
                    raise
            time.sleep(pause * _ENTROPY.uniform(0.5, 1))  # so that the ranks do not all come back at once

    def each(self, request: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Several requests at once, each retried."""
        return in_threads(lambda item: self.retried(functools.partial(request, item)), items, self._requests_at_once)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def s3_answer(error: BaseException) -> tuple[int | None, str | None]:
    """The status and the code that the server gave. s3fs makes a FileNotFoundError of every kind of 404."""
    for cause in causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode"), response.get("Error", {}).get("Code")
    return None, None


def _is_transient(error: BaseException) -> bool:
    status, code = s3_answer(error)
    if status is not None:
        return status in _TRANSIENT_STATUSES or code in _TRANSIENT_S3_CODES
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return False
    classes = {kind.__name__ for cause in causes(error) for kind in type(cause).__mro__}
    statuses = [getattr(cause, name, None) for cause in causes(error) for name in ("status", "status_code", "code")]
    return bool(classes & _TRANSIENT_CLASSES) or any(isinstance(s, int) and s in _TRANSIENT_STATUSES for s in statuses)


def _import_driver(protocol: str) -> Any:
    if "::" in protocol:
        raise UsageError("Checkpoints cannot go through a chain of fsspec URLs. Give the store's own URL.")
    try:
        import fsspec

        return fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        missing = error.__cause__ or error
        requirement = _REQUIREMENTS.get(protocol) or (getattr(missing, "name", None) or "fsspec").partition(".")[0]
        raise UsageError(f"{protocol}:// needs a driver ({missing}). Run: {install_command(requirement)}") from error
    except ValueError:
        raise UsageError(f"fsspec knows no {protocol}://. Correct the URL, or pip install its driver.") from None


def _without_global_generator(value: Any) -> Any:
    if value is random:
        return SimpleNamespace(**{name: _without_global_generator(getattr(random, name)) for name in random.__all__})
    is_draw = type(value) in (type(random.random), type(random.uniform)) and value.__self__ is vars(random)["_inst"]
    return getattr(_ENTROPY, value.__name__) if is_draw else value


def _divert_random(packages: Sequence[str]) -> None:
    """Drivers draw from the global generator to spread their retries, and botocore does to renew EC2 credentials.

    No setting stops all of that, and putting the state back would undo the job's own draws in the meantime.
    """
    prefixes = tuple(f"{package}." for package in packages)
    for module_name, module in sys.modules.copy().items():
        if f"{module_name}.".startswith(prefixes):
            for name, value in getattr(module, "__dict__", {}).copy().items():
                if (diverted := _without_global_generator(value)) is not value:
                    setattr(module, name, diverted)
    with contextlib.suppress(KeyError, AttributeError):  # this one holds `random.random` as a default argument
        constructor = sys.modules["botocore.retries.standard"].ExponentialBackoff.__init__
        constructor.__defaults__ = tuple(map(_without_global_generator, constructor.__defaults__ or ()))


class _LastingExecutor(ThreadPoolExecutor):
    """asyncio looks up host names in a pool, and pools refuse work once Python is exiting."""

    def submit(self, function: Callable[..., R], /, *arguments: Any, **keywords: Any) -> Future[R]:
        with contextlib.suppress(RuntimeError):
            return super().submit(function, *arguments, **keywords)
        outcome: Future[R] = Future()
        try:
            outcome.set_result(function(*arguments, **keywords))
        except Exception as error:
            outcome.set_exception(error)
        return outcome


@functools.cache
def _loop(_process: int) -> asyncio.AbstractEventLoop:
    """One for each process, since its thread does not survive a fork."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_LastingExecutor(thread_name_prefix="samebits-lookup"))
    threading.Thread(target=loop.run_forever, name="samebits-store", daemon=True).start()
    return loop
