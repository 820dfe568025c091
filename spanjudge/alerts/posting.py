"""One HTTP POST to an address that may hold a secret, and so is never repeated in an error."""

import asyncio
import os
import ssl
from collections.abc import Mapping
from functools import cache
from typing import Annotated

from pydantic import AfterValidator, SecretStr

from spanjudge.errors import SpanjudgeError
from spanjudge.evaluators.judge.faults import retry_after
from spanjudge.evaluators.judge.settings import is_http_url

TIMEOUT_S = 10
LONGEST_PAUSE_S = 300
LONGEST_RETRY_AFTER_S = 3_600
MAX_REPLY_BYTES = 64 << 10


class Undelivered(SpanjudgeError):
    def __init__(self, reason: str, status: int | None = None, retry_after_s: float | None = None) -> None:
        super().__init__(reason)
        self.status, self.retry_after_s = status, retry_after_s

    def pause_s(self, failures: int) -> float:
        """How long to wait after so many failures in a row, and at least as long as the server asked."""
        backoff_s = min(2 ** min(failures, 20), LONGEST_PAUSE_S)
        return float(max(backoff_s, min(self.retry_after_s or 0, LONGEST_RETRY_AFTER_S)))


def _http_url(url: SecretStr) -> SecretStr:
    if not is_http_url(url.get_secret_value()):
        raise ValueError("give a URL that starts with http:// or https://")
    return url


SecretUrl = Annotated[SecretStr, AfterValidator(_http_url)]


def from_environment(variable: str) -> str:
    if value := os.environ.get(variable, "").strip():
        return value
    raise Undelivered(f"the environment variable {variable} is not set")


async def post(url: str, body: bytes, headers: Mapping[str, str]) -> bytes:
    """Return the start of the reply once it is accepted, or raise `Undelivered`. Redirects are not followed."""
    import httpx2

    response, reply = None, b""
    try:
        async with (
            asyncio.timeout(TIMEOUT_S),
            httpx2.AsyncClient(verify=_tls(), timeout=None) as client,
            client.stream("POST", url, content=body, headers=headers) as response,
        ):
            async for chunk in response.aiter_bytes():
                if len(reply := reply + chunk) >= MAX_REPLY_BYTES:
                    break
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, OSError) as error:
        if response is None:  # else the status stands, whatever became of the rest
            raise Undelivered(f"the request failed with {type(error).__name__}") from None
    assert response is not None
    if not response.is_success:
        status = response.status_code
        raise Undelivered(f"the server answered {status}", status, retry_after(response.headers))
    return reply


@cache
def _tls() -> ssl.SSLContext:
    import httpx2

    return httpx2.create_ssl_context()
