"""The browsers that are logged in. The list is kept in the data folder, so a login outlasts a restart."""

import hashlib
import logging
import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from spanjudge.server.tokens import Rights, Tokens, signature
from spanjudge.storage.durable import write_durably
from spanjudge.storage.inbox import Clock

LOGINS_FILE = "logins.json"  # no backup has it, so a restored folder has no logins
LOGIN_LASTS_S = 7 * 86_400
MAX_LOGINS = 10_000  # past that the oldest ends

log = logging.getLogger(__name__)


class Logins:
    """Safe to share between threads. A cookie is signed with its token, so a login also ends when that is changed."""

    def __init__(self, path: Path, tokens: Tokens, clock: Clock = time.time) -> None:
        self._path, self._tokens, self._clock = path, tokens, clock
        self._changing = threading.Lock()
        self._ends_s: dict[str, float] = {}  # by a hash of the cookie, oldest first
        with suppress(OSError, msgspec.DecodeError):  # then everyone logs in again
            self._ends_s = msgspec.json.decode(path.read_bytes(), type=dict[str, float])

    def rights(self, cookie: str) -> Rights:
        if self._ends_s.get(_hash(cookie), 0) <= self._clock():
            return frozenset()
        id, _, signed = cookie.partition(".")
        return self._tokens.signer_rights(id, signed)

    def begin(self, token: bytes) -> str:
        """Returns the cookie."""
        id = secrets.token_urlsafe()
        cookie = f"{id}.{signature(token, id)}"
        self._set(cookie, self._clock() + LOGIN_LASTS_S)
        return cookie

    def end(self, cookie: str) -> None:
        self._set(cookie, 0)

    def _set(self, cookie: str, ends_s: float) -> None:
        with self._changing:
            now, logins = self._clock(), self._ends_s | {_hash(cookie): ends_s}
            self._ends_s = dict([login for login in logins.items() if login[1] > now][-MAX_LOGINS:])
            try:
                write_durably(self._path, msgspec.json.encode(self._ends_s))
            except OSError as error:
                log.warning("logins cannot be saved, and will end when the server stops: %s", error)
                self._path.unlink(missing_ok=True)  # or a restart would bring back one that has ended


def _hash(cookie: str) -> str:
    return hashlib.sha256(cookie.encode()).hexdigest()
