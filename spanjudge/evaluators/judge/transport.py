"""One HTTP request to a judge, through the `openai` package and out of sight of tracing."""

import asyncio
import json
import os
import ssl
from collections.abc import AsyncGenerator
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import httpx2
import openai
from opentelemetry import context

from spanjudge.evaluators.judge.faults import Cause, Fault, read_fault
from spanjudge.evaluators.judge.settings import PROVIDERS, JudgeSpec, is_http_url

CONNECT_TIMEOUT_S = 10

# OpenTelemetry's own key, the plain one of its older instrumentors, and OpenLLMetry's.
_SUPPRESS_KEYS = (
    context._SUPPRESS_INSTRUMENTATION_KEY,
    "suppress_instrumentation",
    "suppress_language_model_instrumentation",
)


class Transport:
    """Keeps a client per event loop, because connections cannot move between loops."""

    def __init__(self, spec: JudgeSpec, api_key: str | None) -> None:
        self._spec, self._given_key = spec, api_key
        self._clients: dict[asyncio.AbstractEventLoop, tuple[openai.AsyncOpenAI, AsyncGenerator[None, None]]] = {}

    async def post(self, path: str, body: dict[str, Any], *, timeout_s: float) -> dict[str, Any]:
        """The JSON object that the server answered with, or a Fault. The timeout is for the whole exchange."""
        client = await self._client()
        untraced = context.get_current()
        for key in _SUPPRESS_KEYS:
            untraced = context.set_value(key, True, untraced)
        token = context.attach(untraced)
        try:
            async with asyncio.timeout(timeout_s):
                # `chat.completions.create` would check and copy the body, at more cost than the rest of the call.
                response = await client.post(path, body=body, cast_to=httpx2.Response)
        except TimeoutError:
            raise Fault(Cause.TIMEOUT, "no complete reply before the deadline") from None
        except openai.APIStatusError as error:
            response = error.response
        except openai.APIConnectionError as error:
            # A connection that broke after the request went out may have been billed.
            never_sent = _never_connected(error)
            detail = f"{client.base_url.host}: {error.__cause__ or error}"
            raise Fault(Cause.UNREACHABLE if never_sent else Cause.SERVER, detail) from None
        finally:
            context.detach(token)
        if response.status_code == 200:
            try:
                reply = json.loads(response.content)
            except (ValueError, RecursionError):
                reply = None
            if isinstance(reply, dict) and not reply.get("error"):
                return reply
        # Providers quote a key that they refuse.
        text = response.text.replace(client.api_key, "[key]") if len(client.api_key) > 8 else response.text
        raise read_fault(response.status_code, response.headers, text)

    async def aclose(self) -> None:
        if entry := self._clients.get(asyncio.get_running_loop()):
            await entry[1].aclose()

    async def _client(self) -> openai.AsyncOpenAI:
        loop = asyncio.get_running_loop()
        if entry := self._clients.get(loop):
            return entry[0]
        url, key = self._address_and_key()
        http = openai.DefaultAioHttpClient(verify=_tls(), follow_redirects=False)
        timeout = httpx2.Timeout(None, connect=CONNECT_TIMEOUT_S)
        client = openai.AsyncOpenAI(base_url=url, api_key=key, max_retries=0, timeout=timeout, http_client=http)
        closer = self._close_with_loop(loop, client)
        self._clients[loop] = client, closer
        await anext(closer)
        return client

    async def _close_with_loop(
        self, loop: asyncio.AbstractEventLoop, client: openai.AsyncOpenAI
    ) -> AsyncGenerator[None, None]:
        """A loop closes its suspended generators before it ends, which is the only notice of its end that it gives."""
        _open_transports.add(entry := (self, loop))
        try:
            yield
        finally:
            del self._clients[loop]
            _open_transports.discard(entry)
            await client.close()

    def _address_and_key(self) -> tuple[str, str]:
        spec, provider = self._spec, PROVIDERS[self._spec.provider]
        url = spec.url()
        if not url or not is_http_url(url):
            raise Fault(Cause.SETUP, f"set base_url or {provider.base_url_env} to an http or https address")
        key = (self._given_key or os.environ.get(spec.key_variable, "")).strip()
        is_hosted = spec.provider == "azure" or urlsplit(url).hostname == urlsplit(provider.base_url or "").hostname
        if not key and (spec.api_key_env or (is_hosted and not provider.is_local)):
            raise Fault(Cause.SETUP, f"there is no API key: set the environment variable {spec.key_variable}")
        if not (key.isascii() and key.isprintable()):
            raise Fault(Cause.SETUP, "the API key holds characters that no key has")
        return url, key or "none"


# Garbage collection would drop a forgotten judge's connections unclosed, so they live until their loop ends.
_open_transports: set[tuple[Transport, asyncio.AbstractEventLoop]] = set()


@cache
def _tls() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


def _never_connected(error: BaseException | None) -> bool:
    import aiohttp

    while error and not isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        error = error.__cause__
    return error is not None
