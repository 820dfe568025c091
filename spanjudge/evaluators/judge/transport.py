"""One HTTP request to a judge, through the `openai` package and out of sight of tracing."""

import asyncio
import json
import os
import ssl
from collections.abc import AsyncGenerator
from functools import cache
from typing import Any

import aiohttp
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


# Connections cannot move between event loops, and garbage collection would drop them unclosed. So each client is kept
# here until its loop ends, under its owner, loop, address and key.
_Place = tuple[object, asyncio.AbstractEventLoop, str, str]
_clients: dict[_Place, tuple[openai.AsyncOpenAI, AsyncGenerator[None, None]]] = {}


async def client_for(owner: object, spec: JudgeSpec, given_key: str | None) -> openai.AsyncOpenAI:
    """The owner's client in the running loop. The environment is read each time, so a key that is put right counts."""
    url, key = _address_and_key(spec, given_key)
    place = owner, asyncio.get_running_loop(), url, key
    if place not in _clients:
        http = openai.DefaultAioHttpClient(verify=_tls(), follow_redirects=False)
        timeout = httpx2.Timeout(None, connect=CONNECT_TIMEOUT_S)
        client = openai.AsyncOpenAI(base_url=url, api_key=key, max_retries=0, timeout=timeout, http_client=http)
        _clients[place] = client, _close_with_loop(place)
        await anext(_clients[place][1])
    return _clients[place][0]


async def close_clients(owner: object) -> None:
    for place, (_, closer) in list(_clients.items()):
        if place[:2] == (owner, asyncio.get_running_loop()):
            await closer.aclose()


async def post(client: openai.AsyncOpenAI, path: str, body: dict[str, Any], *, timeout_s: float) -> dict[str, Any]:
    """The JSON object that the server answered with, or a Fault. The timeout is for the whole exchange."""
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


async def _close_with_loop(place: _Place) -> AsyncGenerator[None, None]:
    """A loop closes its suspended generators before it ends, which is the only notice of its end that it gives."""
    try:
        yield
    finally:
        await _clients.pop(place)[0].close()


def _address_and_key(spec: JudgeSpec, given_key: str | None) -> tuple[str, str]:
    provider = PROVIDERS[spec.provider]
    url = spec.url()
    if not url or not is_http_url(url):
        raise Fault(Cause.SETUP, f"set base_url or {provider.base_url_env} to an http or https address")
    key = (given_key or os.environ.get(spec.key_variable, "")).strip()
    if not key and spec.lacks_key():
        raise Fault(Cause.SETUP, f"there is no API key: set the environment variable {spec.key_variable}")
    if not (key.isascii() and key.isprintable()):
        raise Fault(Cause.SETUP, "the API key holds characters that no key has")
    return url, key or "none"


@cache
def _tls() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


def _never_connected(error: BaseException | None) -> bool:
    while error and not isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        error = error.__cause__
    return error is not None
