"""One HTTP request to a judge, out of sight of tracing."""

import asyncio
import json
import os
import re
import ssl
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx2
from opentelemetry import context

from spanjudge.evaluators.judge.faults import Cause, Fault, read_fault
from spanjudge.evaluators.judge.settings import PROVIDERS, JudgeSpec, is_http_url, parse_headers

CONNECT_TIMEOUT_S = 10
_BEFORE_SENDING = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError)
_OPENAI_HEADERS = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}

# OpenTelemetry's own key, the plain one of its older instrumentors, and OpenLLMetry's.
_SUPPRESS_KEYS = (
    context._SUPPRESS_INSTRUMENTATION_KEY,
    "suppress_instrumentation",
    "suppress_language_model_instrumentation",
)


# Connections cannot move between event loops, and garbage collection would drop them unclosed. So each client is kept
# here until its loop ends, under its owner, loop, address, key and headers.
_Place = tuple[object, asyncio.AbstractEventLoop, str, str, frozenset[tuple[str, str]]]
_clients: dict[_Place, tuple["Connections", AsyncGenerator[None, None]]] = {}


@dataclass(frozen=True)
class Connections:
    session: aiohttp.ClientSession
    base_url: SplitResult
    secrets: tuple[str, ...]  # providers quote a key that they refuse


async def client_for(owner: object, spec: JudgeSpec, given_key: str | None) -> Connections:
    """The owner's client in the running loop. The environment is read each time, so a key that is put right counts."""
    url, key = _address_and_key(spec, given_key)
    headers = _headers(spec, url, key)
    place = owner, asyncio.get_running_loop(), url, key, frozenset(headers.items())
    if place not in _clients:
        tls = _tls(os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE"))
        parts = urlsplit(url)
        # `trust_env` would look the proxy up for each request, and send the passwords of .netrc.
        proxies = {} if proxy_bypass(parts.netloc) else getproxies()
        proxy = proxies.get(parts.scheme) or proxies.get("all")
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls, limit=0),  # the judge's limiter bounds them
            headers={"content-type": "application/json", "user-agent": "spanjudge", **headers},
            proxy=f"http://{proxy}" if proxy and "://" not in proxy else proxy,
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S),
        )
        secrets = tuple(value.removeprefix("Bearer ") for value in (key, *headers.values()))
        _clients[place] = Connections(session, parts, secrets), _close_with_loop(place)
        await anext(_clients[place][1])
    return _clients[place][0]


async def close_clients(owner: object) -> None:
    for place, (_, closer) in list(_clients.items()):
        if place[:2] == (owner, asyncio.get_running_loop()):
            await closer.aclose()


async def post(client: Connections, path: str, body: dict[str, Any], *, timeout_s: float) -> dict[str, Any]:
    """The JSON object that the server answered with, or a Fault. The timeout is for the whole exchange."""
    untraced = context.get_current()
    for key in _SUPPRESS_KEYS:
        untraced = context.set_value(key, True, untraced)
    token = context.attach(untraced)
    url = client.base_url._replace(path=f"{client.base_url.path.rstrip('/')}/{path.lstrip('/')}")
    try:
        async with (
            asyncio.timeout(timeout_s),
            client.session.post(url.geturl(), data=json.dumps(body), allow_redirects=False) as response,
        ):
            content = await response.read()
    except aiohttp.ClientError as error:
        # A connection that broke after the request went out may have been billed.
        never_sent = isinstance(error, _BEFORE_SENDING)
        detail = f"{url.hostname}: {error.message if isinstance(error, aiohttp.ClientResponseError) else error}"
        raise Fault(Cause.UNREACHABLE if never_sent else Cause.SERVER, detail) from None
    except TimeoutError:
        raise Fault(Cause.TIMEOUT, "no complete reply before the deadline") from None
    finally:
        context.detach(token)
    if response.status == 200:
        try:
            reply = json.loads(content)
        except (ValueError, RecursionError):
            reply = None
        if isinstance(reply, dict) and not reply.get("error"):
            return reply
    text = content.decode(errors="replace")
    for secret in client.secrets:
        if len(secret) > 8:
            text = text.replace(secret, "[key]")
    raise read_fault(response.status, response.headers, text)


async def _close_with_loop(place: _Place) -> AsyncGenerator[None, None]:
    """A loop closes its suspended generators before it ends, which is the only notice of its end that it gives."""
    try:
        yield
    finally:
        await _clients.pop(place)[0].session.close()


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
    parts = urlsplit(url)
    headers = {} if parts.username else {"Authorization": f"Bearer {key or 'none'}"}
    if key and (spec.provider == "azure" or "api-version=" in url):
        headers["api-key"] = key  # Azure's dated API takes a key in this header only.
    if PROVIDERS["openai"].api_key_env == spec.key_variable or parts.hostname == "api.openai.com":
        headers |= {name: os.environ[variable] for name, variable in _OPENAI_HEADERS.items() if variable in os.environ}
    headers |= spec.headers
    if spec.headers_env:
        if not (listed := os.environ.get(spec.headers_env, "").strip()):
            raise Fault(Cause.SETUP, f"set the environment variable {spec.headers_env}, which headers_env names")
        headers |= parse_headers(listed)
    if not all(re.fullmatch(r"[\w.-]+:[ -~]*", f"{name}:{value}", re.ASCII) for name, value in headers.items()):
        raise Fault(Cause.SETUP, "a header holds characters that HTTP does not allow")
    return {name.lower(): value for name, value in headers.items()}  # so that the user's replace ours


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
