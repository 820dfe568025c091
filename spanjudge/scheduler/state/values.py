"""Small typed values that outlive a restart, or that one process shows to another."""

from collections.abc import Iterable
from typing import Generic, TypeVar

import msgspec

from spanjudge.storage.sqlite import AMONG, Database, as_json

T = TypeVar("T")


class StoredValue(Generic[T]):
    """One value of a type that msgspec can encode, or one for each key. Declare it once, where it belongs."""

    def __init__(self, database: Database, name: str, kind: type[T]) -> None:
        self._database, self._name, self._kind = database, name, kind

    def get(self, key: str = "") -> T | None:
        sql = "SELECT value FROM notes WHERE topic = ? AND subject = ? AND value <> 'null'"
        rows = self._database.rows(sql, (self._name, key))
        return msgspec.json.decode(rows[0][0], type=self._kind) if rows else None

    def items(self) -> list[tuple[str, T]]:
        rows = self._database.rows(
            "SELECT subject, value FROM notes WHERE topic = ? AND value <> 'null'", (self._name,)
        )
        return [(key, msgspec.json.decode(value, type=self._kind)) for key, value in rows]

    def set(self, value: T | None, key: str = "") -> None:
        """None removes it."""
        if value is None:
            self._database.rows("DELETE FROM notes WHERE topic = ? AND subject = ?", (self._name, key))
        else:
            self._database.rows("REPLACE INTO notes VALUES (?, ?, ?)", (self._name, key, as_json(value)))

    def keep_only(self, keys: Iterable[str]) -> None:
        sql = f"DELETE FROM notes WHERE topic = ? AND subject NOT {AMONG}"
        self._database.rows(sql, (self._name, as_json(list(keys))))
