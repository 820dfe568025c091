"""The one gate in front of the HTTP port. A path that it has no rule for needs a right like any other."""

import re
from functools import partial

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request, cookie_parser
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from spanjudge.collector import http_receiver
from spanjudge.collector.server_spec import Right, ServerSpec
from spanjudge.server.tokens import Rights, Tokens, is_loopback
from spanjudge.web.access import login
from spanjudge.web.access.logins import Logins
from spanjudge.web.api import phoenix
from spanjudge.web.api.operations import OPERATIONS
from spanjudge.web.pages.rendering import reader_rights
from spanjudge.workspace import protocol

_READING = ("GET", "HEAD")
_ANNOTATING = re.compile(r"/v1/(annotations|(span|document|trace|session)_(annotations|notes))")
# A Langfuse client has one key for its traces and its scores. Like evaluation events, they never count as a person's.
_OF_LANGFUSE = ("/api/public/scores", "/api/public/ingestion", "/api/public/projects")
_BROWSER_HEADERS = [
    (b"content-security-policy", b"default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"),
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"DENY"),
    (b"referrer-policy", b"same-origin"),
]
_NO_STORE = [(b"cache-control", b"no-store")]  # or Back would show a page after its reader has logged out
_CHALLENGE = {"www-authenticate": "Bearer"}

Headers = dict[bytes, bytes]


class _Refused(Exception):
    def __init__(self, status: int, reason: str) -> None:
        self.status, self.reason = status, reason


def guarded(app: ASGIApp, spec: ServerSpec, tokens: Tokens, logins: Logins) -> ASGIApp:
    guard = _Guard(app, spec, tokens, logins)
    if not spec.cors_origins:
        return guard
    return CORSMiddleware(
        guard,
        allow_origins=spec.cors_origins,
        allow_methods=["*"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["Retry-After"],
    )


class _Guard:
    def __init__(self, app: ASGIApp, spec: ServerSpec, tokens: Tokens, logins: Logins) -> None:
        self._app, self._spec, self._tokens, self._logins = app, spec, tokens, logins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, path, headers = scope["method"], scope["path"], dict(scope["headers"])
        right = _needed(method, path)
        if right != "ingest":
            send = partial(_send_with, _BROWSER_HEADERS + (_NO_STORE if self._tokens and right else []), send)
        rights = None
        try:
            if not self._tokens and path != "/healthz":
                self._check_host(headers)
            if method not in _READING:
                self._check_origin(headers)
            if self._tokens and right:
                other: Right = "ingest" if path in _OF_LANGFUSE else right
                rights = await self._check_right(headers, right, other, login.sender_of(scope))
        except _Refused as refusal:
            await _response(Request(scope), refusal)(scope, receive, send)
            return
        reader_rights.set(rights)
        app = self._app
        if path == login.PATH:
            app = await login.login(Request(scope, receive), self._tokens, self._logins)
        elif path == login.LOGOUT_PATH and method == "POST":
            app = await login.logout(Request(scope), self._logins)
        await app(scope, receive, send)

    def _check_host(self, headers: Headers) -> None:
        """With no token to ask for, a page elsewhere could point its own name at 127.0.0.1 and read everything."""
        host = re.sub(r":\d*$", "", headers.get(b"host", b"localhost").decode("latin-1")).strip("[]").lower()
        if host not in self._spec.hosts and not is_loopback(host):
            raise _Refused(403, f"this server does not answer to the name {host[:100]!r}; add it to server.hosts")

    def _check_origin(self, headers: Headers) -> None:
        if _is_from_another_site(headers) and headers[b"origin"].decode("latin-1") not in self._spec.cors_origins:
            raise _Refused(403, "a page of another site sent this request; list its origin in server.cors_origins")

    async def _check_right(self, headers: Headers, right: Right, other: Right, sender: str) -> Rights:
        rights: Rights = frozenset()
        # A listed origin brings a token of its own: it may not act as whoever is logged in.
        if not _is_from_another_site(headers):
            cookies = cookie_parser(headers.get(b"cookie", b"").decode("latin-1"))
            rights = self._logins.rights(cookies.get(login.COOKIE, ""))
        if right not in rights:  # beside a login, the header may be a proxy's own, and no guess
            rights |= await self._tokens.header_rights(headers.get(b"authorization", b"").decode("latin-1"), sender)
        if not rights:
            raise _Refused(401, "send a valid token as `Authorization: Bearer ...`")
        if right not in rights and other not in rights:
            raise _Refused(403, f"this needs the {'feedback or the annotate' if right == 'feedback' else right} token")
        return rights


def _needed(method: str, path: str) -> Right | None:
    if path in (login.PATH, phoenix.VERSION_PATH):
        return None
    if path in _OF_LANGFUSE:
        return "feedback"
    if method in _READING:
        return None if path == "/healthz" or path.startswith("/static/") else "read"
    if method == "POST" and path in http_receiver.PATHS:
        return "ingest"
    if method == "POST" and path.startswith(f"{protocol.PREFIX}/"):
        return OPERATIONS[path].right if path in OPERATIONS else "read"  # which is then told that there is none
    if method == "POST" and _ANNOTATING.fullmatch(path):
        return "feedback"
    if method == "DELETE" and re.fullmatch(r"/v1/annotations(/\d+)?", path):
        return "annotate"
    if method == "POST" and path == login.LOGOUT_PATH:
        return "read"
    return "admin"


def _is_from_another_site(headers: Headers) -> bool:
    """Only browsers send these headers. The first holds even behind a proxy that rewrites Host."""
    if b"origin" not in headers or headers.get(b"sec-fetch-site") == b"same-origin":
        return False
    return headers[b"origin"].partition(b"://")[2].lower() != headers.get(b"host", b"").lower()


def _response(request: Request, refusal: _Refused) -> Response:
    reading, unknown = request.method in _READING, refusal.status == 401
    if unknown and request.scope["path"] == login.LOGOUT_PATH:  # such as from a second tab
        return RedirectResponse(login.PATH, 303)
    if reading and unknown and "text/html" in request.headers.get("accept", ""):
        return login.redirect_to_login(request)
    headers = _CHALLENGE if unknown else {}
    if reading or request.scope["path"] not in http_receiver.PATHS:
        return JSONResponse({"detail": refusal.reason}, refusal.status, headers)
    content_type, body = http_receiver.denial(dict(request.scope["headers"]), refusal.status, refusal.reason)
    return Response(body, refusal.status, headers, content_type.decode())


async def _send_with(headers: list[tuple[bytes, bytes]], send: Send, message: Message) -> None:
    if message["type"] == "http.response.start":
        message = {**message, "headers": [*message.get("headers", ()), *headers]}
    await send(message)
