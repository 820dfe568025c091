"""The tokens in the environment, the rights of each, and the cookie that stands in for one in a browser."""

import base64
import hmac
import ipaddress
import os
import re
import time
from collections.abc import Mapping

from spanjudge.collector.server_spec import Right
from spanjudge.errors import UsageError

ADMIN_VARIABLE = "SPANJUDGE_TOKEN"
LOGIN_LASTS_S = 7 * 86_400

Rights = frozenset[Right]

_GRANTS: dict[Right, Rights] = {
    "ingest": frozenset({"ingest"}),
    "read": frozenset({"read"}),
    "annotate": frozenset({"read", "annotate"}),
    "admin": frozenset({"ingest", "read", "annotate", "admin"}),
}


class Tokens:
    """False if there are none. Whatever is not a known token has no rights."""

    def __init__(self, variables: Mapping[Right, str]) -> None:
        self._known = [(_read(right, variable), _GRANTS[right]) for right, variable in variables.items()]
        if os.environ.get(ADMIN_VARIABLE):
            self._known.append((_read("admin", ADMIN_VARIABLE), _GRANTS["admin"]))

    def __bool__(self) -> bool:
        return bool(self._known)

    def rights(self, token: bytes) -> Rights:
        return frozenset(right for known, own in self._known if hmac.compare_digest(token, known) for right in own)

    def header_rights(self, authorization: str) -> Rights:
        """Of `Bearer TOKEN`, or of Basic auth with the token as its password."""
        scheme, _, value = authorization.strip().partition(" ")
        try:
            if scheme.lower() == "basic":
                return self.rights(base64.b64decode(value).partition(b":")[2])
            return self.rights(value.strip().encode()) if scheme.lower() == "bearer" else frozenset()
        except ValueError:
            return frozenset()

    def cookie_rights(self, cookie: str) -> Rights:
        expires = cookie.partition(".")[0]
        for token, _ in self._known:
            if hmac.compare_digest(cookie.encode(), _signed(token, expires).encode()) and int(expires) > time.time():
                return self.rights(token)
        return frozenset()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def cookie_for(token: bytes, *, now_s: float) -> str:
    """Signed with the token, so a login outlasts a restart and ends when the token is changed."""
    return _signed(token, str(int(now_s + LOGIN_LASTS_S)))


def _signed(token: bytes, expires: str) -> str:
    return f"{expires}.{hmac.digest(token, f'spanjudge login until {expires}'.encode(), 'sha256').hex()}"


def _read(right: Right, variable: str) -> bytes:
    token = os.environ.get(variable, "").strip()
    if not token:
        # What does not look like a variable's name may be the token itself, which must not be printed.
        name = variable if re.fullmatch("[A-Z][A-Z0-9_]*", variable) else "that it names"
        raise UsageError(f"server.tokens.{right}: the environment variable {name} is not set, or is empty")
    if not (token.isascii() and token.isprintable()):
        raise UsageError(f"the token in {variable} must be printable ASCII, or no header could carry it")
    return token.encode()
