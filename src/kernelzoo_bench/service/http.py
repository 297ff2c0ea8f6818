"""Requests with JSON, which try again as Slack's and GitHub's documents ask.

An address may be a secret, so no message here ever holds one.
"""

import http.client
import json
import time
import urllib.error
import urllib.request
from collections.abc import Mapping
from email.message import Message
from typing import Any

from ..schema.errors import UserError

_TIMEOUT_SECONDS = 10
_BACKOFF_SECONDS = (1, 3)
_MOST_REPLY_BYTES = 32 << 20
# For a rate limit that does not say how long it lasts.
_RATE_LIMIT_SECONDS = 60


class HttpError(UserError):
    def __init__(
        self, reason: str, status: int | None = None, wait_seconds: float | None = None
    ) -> None:
        """`wait_seconds` is how long the server asked to be left alone."""
        super().__init__(reason)
        self.status, self.wait_seconds = status, wait_seconds


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would turn a POST into a GET, or hand a token to another host."""

    def redirect_request(self, *arguments: Any) -> None:
        return None


def request(
    method: str,
    url: str,
    body: object = None,
    headers: Mapping[str, str] | None = None,
    *,
    patience_seconds: float,
    repeatable: bool = True,
) -> bytes:
    """Wait at most `patience_seconds` before another try.

    Unless it is `repeatable`, a request that may have been carried out is not sent again.
    """
    for backoff in _BACKOFF_SECONDS:
        try:
            return _send(method, url, body, headers or {})
        except HttpError as error:
            passing = repeatable and (
                error.status is None or error.status == 408 or error.status >= 500
            )
            wait = backoff if error.wait_seconds is None else error.wait_seconds
            if wait > patience_seconds or not (passing or error.wait_seconds is not None):
                raise
            time.sleep(wait)
    return _send(method, url, body, headers or {})


def _send(method: str, url: str, body: object, headers: Mapping[str, str]) -> bytes:
    data = None if body is None else json.dumps(body).encode()
    usual = {"Content-Type": "application/json", "User-Agent": "kernelzoo"}
    try:
        asked = urllib.request.Request(url, data, usual | dict(headers), method=method)
        with urllib.request.build_opener(_NoRedirects).open(
            asked, timeout=_TIMEOUT_SECONDS
        ) as reply:
            return bytes(reply.read(_MOST_REPLY_BYTES)) if method == "GET" else b""
    except urllib.error.HTTPError as error:
        with error:
            raise HttpError(
                f"HTTP {error.code}", error.code, _asked_wait(error.code, error.headers)
            ) from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        raise HttpError(f"no answer ({type(cause).__name__})") from None


def _asked_wait(status: int, headers: Message) -> float | None:
    if (seconds := headers.get("Retry-After", "")).isdecimal():
        return int(seconds)
    reset = headers.get("X-RateLimit-Reset", "")
    if status in (403, 429) and headers.get("X-RateLimit-Remaining") == "0" and reset.isdecimal():
        return max(0, int(reset) - time.time())
    return _RATE_LIMIT_SECONDS if status == 429 else None
