"""Hugging Face Hub names, reachability and errors."""

import functools
import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from ..errors import OfflineError, UserError, summarize_error

CONNECTION_TIMEOUT_SECONDS = 10
CONNECTION_CHECK_INTERVAL_SECONDS = 300
PERMANENT_STATUS_CODES = 401, 403, 404
TOKEN_REMEDY = "For a private or gated repository, set HF_TOKEN to a token that has access to it."
RATE_LIMIT_REMEDY = "Wait and run the same command. Setting HF_TOKEN raises the rate limit of anonymous requests."
OFFLINE_REMEDY = (
    "Run `cramming-sas prepare` with the same settings on a machine that reaches the Hub, without HF_HUB_OFFLINE, and "
    "with the same HF_HOME and CRAMMING_SAS_CACHE directories."
)


def is_hub_name(name: str) -> bool:
    """Match `owner/name`, unless `owner` is an existing directory, which makes it a local path."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not Path(name).parent.exists()


def find_offline_reason() -> str | None:
    """Return why the Hub cannot be used, or None if it answers a request."""
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set"
    return _check_connection(constants.ENDPOINT, time.monotonic() // CONNECTION_CHECK_INTERVAL_SECONDS)


@functools.lru_cache(maxsize=1)
def _check_connection(endpoint: str, _interval_index: float) -> str | None:
    from huggingface_hub import get_session

    try:
        get_session().head(endpoint, timeout=CONNECTION_TIMEOUT_SECONDS)
    except Exception as error:  # the HTTP library, and so the error's type, depends on huggingface_hub's version
        return f"{endpoint} is unreachable ({summarize_error(error)})"
    return None


@contextmanager
def translate_hub_errors(key: str, name: str, remedy: str) -> Iterator[None]:
    """Report a failure to load `name`, a path or a Hub name. While the Hub is unreachable, read only its cache."""
    offline_reason = find_offline_reason() if is_hub_name(name) else None
    try:
        with _use_cache_only() if offline_reason else nullcontext():
            yield
    except UserError:
        raise
    except Exception as error:  # the Hub's clients raise unrelated types for offline, missing and gated repositories
        subject = f"Cannot load {key}={name}"
        if offline_reason:
            cause = f"it is neither a local path nor in the Hub's cache, and {offline_reason}"
            raise OfflineError(f"{subject}: {cause}.", f"{OFFLINE_REMEDY} {remedy}") from error
        if is_hub_name(name):
            subject += " from the Hub, and there is no such local path"
        raise UserError(f"{subject}: {describe_hub_error(error)}\n{remedy}") from error


@contextmanager
def _use_cache_only() -> Iterator[None]:
    """Without it, the Hub's clients retry each request for half a minute before they fall back to their cache."""
    from huggingface_hub import constants

    was_offline = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = True
    datasets_logger = logging.getLogger("datasets")  # it warns twice for each split that it reads from the cache
    level = datasets_logger.level
    datasets_logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline
        datasets_logger.setLevel(level)


def describe_hub_error(error: BaseException, token_remedy: str = TOKEN_REMEDY) -> str:
    """Return the HTTP status and the server's message, which the first line of the client's message lacks."""
    if (http_error := _find_http_error(error)) is None:
        cause = summarize_error(error).rstrip(".")
        # datasets discards the response for a missing or gated repository.
        return f"{cause}. {token_remedy}" if type(error).__name__ == "DatasetNotFoundError" else f"{cause}."
    response = http_error.response
    message = " ".join((http_error.server_message or "").split()).rstrip(".")
    cause = ": ".join(filter(None, [f"HTTP {response.status_code} {response.reason_phrase}", message]))
    request = f" (request {http_error.request_id})" if http_error.request_id else ""
    remedy = RATE_LIMIT_REMEDY if response.status_code == 429 else token_remedy
    return f"{cause}{request}. {remedy}" if response.status_code < 500 else f"{cause}{request}."


def raise_if_permanent(error: BaseException, subject: str) -> None:
    """Raise a `UserError` that starts with `subject`, unless retrying the request that raised `error` may succeed."""
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        raise OfflineError(f"{subject}: HF_HUB_OFFLINE is set.", OFFLINE_REMEDY) from error
    http_error = _find_http_error(error)
    status_code = http_error.response.status_code if http_error else None
    if status_code in PERMANENT_STATUS_CODES or isinstance(error, FileNotFoundError):
        raise UserError(f"{subject}: {describe_hub_error(error)}") from error


def _find_http_error(error: BaseException) -> Any:
    """Search the chain of exceptions, in which the clients wrap the response."""
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

    current: BaseException | None = error
    visited = []
    while current is not None and current not in visited:
        # The clients request optional files, so a wrapped 404 for a file is not the cause.
        if isinstance(current, HfHubHTTPError) and (current is error or not isinstance(current, EntryNotFoundError)):
            return current
        visited.append(current)
        current = current.__cause__ or current.__context__
    return None
