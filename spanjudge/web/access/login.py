"""The login page, which trades a token for a cookie, and the way out."""

import asyncio
import re
from urllib.parse import parse_qsl, urlencode

from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.types import Scope

from spanjudge.server.tokens import Tokens
from spanjudge.web.access.logins import LOGIN_LASTS_S, Logins
from spanjudge.web.pages.rendering import render

PATH = "/login"
LOGOUT_PATH = "/logout"
COOKIE = "spanjudge_login"
MAX_FORM_BYTES = 16 << 10


def redirect_to_login(request: Request) -> Response:
    wanted = b"?".join(filter(None, [request.scope["raw_path"], request.scope["query_string"]]))
    return RedirectResponse(_login_url(wanted.decode("latin-1")), 303)


async def login(request: Request, tokens: Tokens, logins: Logins) -> Response:
    wanted = request.query_params.get("next", "/")
    # Browsers take //host and /\host for other sites, and drop tabs and line breaks before they look.
    wanted = wanted if re.fullmatch(r"/(?![/\\])[!-~]*", wanted) else "/"
    if not tokens:
        return RedirectResponse(wanted, 303)
    if request.method != "POST":
        return _page(wanted)
    token = await _posted_token(request)
    if not (rights := await tokens.rights(token, sender_of(request.scope))):
        return _page(wanted, "That is not a token of this server.", 401)
    if "read" not in rights:
        return _page(wanted, "That token may only send traces. Use one that may read.", 403)
    # Behind a proxy that ends TLS, only the browser's Origin tells that the page came over it.
    secure = request.scope["scheme"] == "https" or request.headers.get("origin", "").startswith("https:")
    response = RedirectResponse(wanted, 303)
    cookie = await asyncio.to_thread(logins.begin, token)
    response.set_cookie(COOKIE, cookie, max_age=LOGIN_LASTS_S, secure=secure, httponly=True, samesite="lax")
    return response


async def logout(request: Request, logins: Logins) -> Response:
    if cookie := request.cookies.get(COOKIE):
        await asyncio.to_thread(logins.end, cookie)
    response = RedirectResponse(PATH, 303)
    response.delete_cookie(COOKIE)
    return response


def sender_of(scope: Scope) -> str:
    return str((scope.get("client") or ["an unknown address"])[0])


async def _posted_token(request: Request) -> bytes:
    form = b""
    try:
        async for chunk in request.stream():
            if len(form := form + chunk) > MAX_FORM_BYTES:
                return b""
    except ClientDisconnect:
        return b""
    return dict(parse_qsl(form.decode("latin-1"))).get("token", "").strip().encode()


def _page(wanted: str, error: str = "", status: int = 200) -> Response:
    return render("login.html", status_code=status, action=_login_url(wanted), error=error)


def _login_url(wanted: str) -> str:
    return f"{PATH}?{urlencode({'next': wanted})}"
