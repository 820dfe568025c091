"""User and session ids that stay distinct, and can be asked for, without being readable: a keyed hash of each."""

import hmac
import re
from collections.abc import Iterable
from pathlib import Path

from spanjudge.storage import layout
from spanjudge.storage.paths import STAND_INS
from spanjudge.storage.views.quoting import literal

MARK = "[REDACTED:"
PSEUDONYM = r"\[REDACTED:id:[a-p]{24}\]"

_AS_LETTERS = str.maketrans("0123456789", "ghijklmnop")  # digits could be taken for a card or phone number
_ANY_FORM = re.compile(r"decode\(unhex\('([0-9a-f]*)'\)\)")  # not within a text, where each quote would be doubled


def existing_id_key(data: Path) -> bytes | None:
    if fetch := STAND_INS.get(data):
        return (fetch(layout.ID_KEY) or b"").strip() or None
    path = data / layout.ID_KEY
    return path.read_bytes().strip() if path.exists() else None


def pseudonym(id: str, key: bytes) -> str:
    """It does not depend on the rules, so an id is still found after they change. A pseudonym is its own."""
    if id.startswith(MARK) and re.fullmatch(PSEUDONYM, id):
        return id
    digest = hmac.digest(key, id.encode(errors="surrogatepass"), "sha256")[:12].hex()
    return f"{MARK}id:{digest.translate(_AS_LETTERS)}]"


def id_keys(folders: Iterable[Path]) -> list[bytes]:
    return list(filter(None, map(existing_id_key, folders)))


def stored_forms(id: str, keys: Iterable[bytes]) -> list[str]:
    """The id itself, and then its pseudonyms."""
    return list(dict.fromkeys([id, *(pseudonym(id, key) for key in keys)]))


def any_form(id: str) -> str:
    """SQL for a member of an IN list. It is the id as it stands, to which `with_stored_forms` adds its pseudonyms.

    So a filter belongs to no folder, and no key is ever within reach of a query.
    """
    return f"decode(unhex('{id.encode().hex()}'))"


def with_stored_forms(sql: str, folders: Iterable[Path]) -> str:
    if not _ANY_FORM.search(sql):
        return sql
    keys = id_keys(folders)
    return _ANY_FORM.sub(lambda id: ", ".join(map(literal, stored_forms(bytes.fromhex(id[1]).decode(), keys))), sql)
