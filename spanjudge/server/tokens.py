"""The tokens in the environment, the rights of each, and what happens to wrong ones."""

import asyncio
import base64
import hmac
import ipaddress
import logging
import math
import os
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import get_args

from spanjudge.collector.server_spec import Right
from spanjudge.errors import UsageError

ADMIN_VARIABLE = "SPANJUDGE_TOKEN"
MIN_TOKEN_CHARS = 16
FREE_GUESSES, GUESS_EVERY_S, MAX_GUESS_WAIT_S = 20, 0.5, 5
LOG_EVERY_S = 10

log = logging.getLogger(__name__)

Rights = frozenset[Right]

_GRANTS: dict[Right, Rights] = {
    "ingest": frozenset({"ingest"}),
    "read": frozenset({"read"}),
    "feedback": frozenset({"feedback"}),
    "annotate": frozenset({"read", "feedback", "annotate"}),
    "experiment": frozenset({"ingest", "read", "feedback", "annotate", "experiment"}),
    "admin": frozenset(get_args(Right)),
}


class Tokens:
    """False if there are none. Whatever is not a known token has no rights."""

    def __init__(self, variables: Mapping[Right, str]) -> None:
        self._known = [(_read(right, variable), _GRANTS[right]) for right, variable in variables.items()]
        if os.environ.get(ADMIN_VARIABLE):
            self._known.append((_read("admin", ADMIN_VARIABLE), _GRANTS["admin"]))
        self._guesses = Guesses()

    def __bool__(self) -> bool:
        return bool(self._known)

    async def rights(self, token: bytes, sender: str) -> Rights:
        """A wrong token is logged, and its answer held back. A right one never waits, so no guesser can lock it out."""
        rights = frozenset(right for known, own in self._known if hmac.compare_digest(token, known) for right in own)
        if token and not rights:
            await asyncio.sleep(self._guesses.count(sender))
        return rights

    async def header_rights(self, authorization: str, sender: str) -> Rights:
        """Of `Bearer TOKEN`, or of Basic auth with the token as its password."""
        scheme, _, value = authorization.strip().partition(" ")
        token = b""
        with suppress(ValueError):
            if scheme.lower() == "basic":
                token = base64.b64decode(value).partition(b":")[2]
            elif scheme.lower() == "bearer":
                token = value.strip().encode()
        return await self.rights(token, sender)

    def signer_rights(self, text: str, signed: str) -> Rights:
        """Of the token that made this `signature` of the text."""
        signers = (own for token, own in self._known if hmac.compare_digest(signed, signature(token, text)))
        return frozenset(right for own in signers for right in own)


class Guesses:
    """Paces the answers to wrong tokens, from all senders together, since addresses are cheap."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._count = 0
        self._answer_at = self._logged_at = -math.inf

    def count(self, sender: str) -> float:
        """Returns the seconds for which to hold back the answer."""
        now = self._clock()
        self._count += 1
        if now - self._logged_at >= LOG_EVERY_S:
            self._logged_at = now
            log.warning("a wrong token came from %s; there have been %d since the start", sender, self._count)
        turn = max(self._answer_at, now - FREE_GUESSES * GUESS_EVERY_S) + GUESS_EVERY_S
        self._answer_at = min(turn, now + MAX_GUESS_WAIT_S)
        return max(self._answer_at - now, 0)


def signature(token: bytes, text: str) -> str:
    return hmac.digest(token, f"spanjudge login {text}".encode(), "sha256").hex()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _read(right: Right, variable: str) -> bytes:
    token = os.environ.get(variable, "").strip()
    if not token:
        # What does not look like a variable's name may be the token itself, which must not be printed.
        name = variable if re.fullmatch("[A-Z][A-Z0-9_]*", variable) else "that it names"
        raise UsageError(f"server.tokens.{right}: the environment variable {name} is not set, or is empty")
    if not (token.isascii() and token.isprintable()):
        raise UsageError(f"the token in {variable} must be printable ASCII, or no header could carry it")
    if len(token) < MIN_TOKEN_CHARS:
        raise UsageError(
            f"the token in {variable} is short enough to guess: it needs at least {MIN_TOKEN_CHARS} characters. "
            "Set it to what `openssl rand -hex 32` prints, here and wherever it is sent from"
        )
    return token.encode()
