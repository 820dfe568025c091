"""User and session ids that stay distinct, and can be asked for, without being readable: a keyed hash of each."""

import hmac
import re
import secrets
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from spanjudge.privacy.redaction import MARK, PSEUDONYM, Redact
from spanjudge.storage import layout
from spanjudge.storage.durable import write_durably

_AS_LETTERS = str.maketrans("0123456789", "ghijklmnop")  # digits could be taken for a card or phone number


def id_key(data: Path) -> bytes:
    """A data folder's key, which is made when it is first needed."""
    if (key := existing_id_key(data)) is None:
        with FileLock(data / "open.lock"):
            if (key := existing_id_key(data)) is None:
                write_durably(data / layout.ID_KEY, key := secrets.token_hex(32).encode())
    return key


def existing_id_key(data: Path) -> bytes | None:
    path = data / layout.ID_KEY
    return path.read_bytes().strip() if path.exists() else None


def pseudonym(id: str, key: bytes) -> str:
    """It does not depend on the rules, so an id is still found after they change. A pseudonym is its own."""
    if id.startswith(MARK) and re.fullmatch(PSEUDONYM, id):
        return id
    digest = hmac.digest(key, id.encode(errors="surrogatepass"), "sha256")[:12].hex()
    return f"{MARK}id:{digest.translate(_AS_LETTERS)}]"


def is_masked(id: str) -> bool:
    """Whether the id was redacted like any other text, so that it may stand for many."""
    return MARK in id and not re.fullmatch(PSEUDONYM, id)


@dataclass(frozen=True, slots=True)
class StorageRedactor:
    """Redacts what is about to be stored."""

    text: Redact
    key: bytes

    def __call__(self, text: str) -> str:
        return self.text(text)

    def id(self, id: str) -> str:
        return id if self.text(id) == id else pseudonym(id, self.key)
