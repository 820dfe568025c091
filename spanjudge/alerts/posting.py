"""One HTTP POST to an address that may hold a secret, and so is never repeated in an error."""

import asyncio
import os
import ssl
from collections.abc import Mapping
from functools import cache
from typing import Annotated

from pydantic import AfterValidator, SecretStr

from spanjudge.errors import SpanjudgeError
from spanjudge.evaluators.judge.settings import is_http_url

TIMEOUT_S = 10
LONGEST_PAUSE_S = 300


class Undelivered(SpanjudgeError):
    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.status = status


def _http_url(url: SecretStr) -> SecretStr:
    if not is_http_url(url.get_secret_value()):
        raise ValueError("give a URL that starts with http:// or https://")
    return url


SecretUrl = Annotated[SecretStr, AfterValidator(_http_url)]


def from_environment(variable: str) -> str:
    if value := os.environ.get(variable, "").strip():
        return value
    raise Undelivered(f"the environment variable {variable} is not set")


def pause_s(failures: int) -> float:
    """How long to wait after so many failures in a row."""
    return float(min(2 ** min(failures, 20), LONGEST_PAUSE_S))


async def post(url: str, body: bytes, headers: Mapping[str, str]) -> None:
    """Return once it is accepted, or raise `Undelivered`. Redirects are not followed, and no reply is read."""
    import httpx2

    try:
        async with (
            asyncio.timeout(TIMEOUT_S),
            httpx2.AsyncClient(verify=_tls(), timeout=None) as client,
            client.stream("POST", url, content=body, headers=headers) as response,
        ):
            status = response.status_code
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, OSError) as error:
        raise Undelivered(f"the request failed with {type(error).__name__}") from None
    if not 200 <= status < 300:
        raise Undelivered(f"the server answered {status}", status)


@cache
def _tls() -> ssl.SSLContext:
    import httpx2

    return httpx2.create_ssl_context()
