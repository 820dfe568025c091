"""Which ids are stored as pseudonyms, and the key that those are made with."""

import re
import secrets
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from spanjudge.privacy.redaction import Redact
from spanjudge.storage import layout
from spanjudge.storage.durable import write_durably
from spanjudge.storage.pseudonyms import MARK, PSEUDONYM, existing_id_key, pseudonym


def id_key(data: Path) -> bytes:
    """A data folder's key, which is made when it is first needed."""
    if (key := existing_id_key(data)) is None:
        with FileLock(data / "open.lock"):
            if (key := existing_id_key(data)) is None:
                write_durably(data / layout.ID_KEY, key := secrets.token_hex(32).encode())
    return key


def is_masked(id: str) -> bool:
    """Whether the id was redacted like any other text, so that it may stand for many."""
    return MARK in id and not re.fullmatch(PSEUDONYM, id)


@dataclass(frozen=True, slots=True)
class StorageRedactor:
    """Redacts what is about to be stored."""

    text: Redact
    name: Redact  # for an attribute's, where a user's broad pattern would hide what the span is read by
    key: bytes
    own_ids: frozenset[str] = frozenset()  # the attributes that the user has mapped to `user_id` or `session_id`

    def __call__(self, text: str) -> str:
        return self.text(text)

    def id(self, id: str) -> str:
        return id if self.text(id) == id else pseudonym(id, self.key)
