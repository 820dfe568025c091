"""One HTTP request to a judge, through the `openai` package and out of sight of tracing."""

import asyncio
import json
import os
import re
import ssl
from collections.abc import AsyncGenerator
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import aiohttp
import httpx2
import openai
from opentelemetry import context

from spanjudge.evaluators.judge.faults import Cause, Fault, read_fault
from spanjudge.evaluators.judge.settings import PROVIDERS, JudgeSpec, is_http_url, parse_headers

CONNECT_TIMEOUT_S = 10

# OpenTelemetry's own key, the plain one of its older instrumentors, and OpenLLMetry's.
_SUPPRESS_KEYS = (
    context._SUPPRESS_INSTRUMENTATION_KEY,
    "suppress_instrumentation",
    "suppress_language_model_instrumentation",
)


# Connections cannot move between event loops, and garbage collection would drop them unclosed. So each client is kept
# here until its loop ends, under its owner, loop, address, key and headers.
_Place = tuple[object, asyncio.AbstractEventLoop, str, str, frozenset[tuple[str, str]]]
_clients: dict[_Place, tuple[openai.AsyncOpenAI, AsyncGenerator[None, None]]] = {}


async def client_for(owner: object, spec: JudgeSpec, given_key: str | None) -> openai.AsyncOpenAI:
    """The owner's client in the running loop. The environment is read each time, so a key that is put right counts."""
    url, key = _address_and_key(spec, given_key)
    headers = _headers(spec, url, key)
    place = owner, asyncio.get_running_loop(), url, key, frozenset(headers.items())
    if place not in _clients:
        tls = _tls(os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE"))
        parts = urlsplit(url)
        client = openai.AsyncOpenAI(
            base_url=parts._replace(query="").geturl(),
            api_key=key or "none",
            default_query=dict(parse_qsl(parts.query, keep_blank_values=True)),
            default_headers=headers,
            max_retries=0,
            timeout=httpx2.Timeout(None, connect=CONNECT_TIMEOUT_S),
            http_client=openai.DefaultAioHttpClient(verify=tls, follow_redirects=False),
        )
        if PROVIDERS["openai"].api_key_env != spec.key_variable and parts.hostname != "api.openai.com":
            client.organization = client.project = None  # The package reads them from the environment.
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
    text = response.text
    for secret in (client.api_key, *client._custom_headers.values()):
        if len(secret := str(secret).removeprefix("Bearer ")) > 8:
            text = text.replace(secret, "[key]")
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
    key = (given_key or os.environ.get(spec.key_variable or "", "")).strip()
    if not key and spec.lacks_key():
        raise Fault(Cause.SETUP, f"there is no API key: {spec.key_advice()}")
    if not (key.isascii() and key.isprintable()):
        raise Fault(Cause.SETUP, "the API key holds characters that no key has")
    return url, key


def _headers(spec: JudgeSpec, url: str, key: str) -> dict[str, str]:
    # Azure's dated API takes a key in this header only.
    headers = {"api-key": key} if key and (spec.provider == "azure" or "api-version=" in url) else {}
    headers |= spec.headers
    if spec.headers_env:
        if not (listed := os.environ.get(spec.headers_env, "").strip()):
            raise Fault(Cause.SETUP, f"set the environment variable {spec.headers_env}, which headers_env names")
        headers |= parse_headers(listed)
    if not all(re.fullmatch(r"[\w.-]+:[ -~]*", f"{name}:{value}", re.ASCII) for name, value in headers.items()):
        raise Fault(Cause.SETUP, "a header holds characters that HTTP does not allow")
    # The package's own header is replaced only by one in the same letter case.
    return {"Authorization" if name.lower() == "authorization" else name: value for name, value in headers.items()}


@cache
def _tls(bundle: str | None) -> ssl.SSLContext:
    """Trusts the system's authorities, or those of SSL_CERT_FILE, and those of the bundle."""
    tls = httpx2.create_ssl_context()
    if bundle:
        try:
            tls.load_verify_locations(*((None, bundle) if Path(bundle).is_dir() else (bundle,)))
        except OSError as error:
            raise Fault(Cause.SETUP, f"cannot read the CA bundle {bundle}: {error}") from None
    return tls


def _never_connected(error: BaseException | None) -> bool:
    while error and not isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        error = error.__cause__
    return error is not None
