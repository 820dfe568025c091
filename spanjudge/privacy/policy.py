"""How spans are read, what may be kept, and for how long. It lives in the data folder, so a writer needs no config."""

from pathlib import Path
from typing import Literal, get_args

import msgspec

from spanjudge.errors import StorageUnavailable
from spanjudge.prices import OwnPrice
from spanjudge.storage import layout
from spanjudge.storage.durable import write_durably
from spanjudge.storage.folder import Folder
from spanjudge.storage.schema import TableName

RuleName = Literal["email", "card", "api_key", "phone", "iban"]
Before = Literal["storage", "judge"]

PERSONAL_IDS = ("session_id", "user_id")


class Redaction(msgspec.Struct, frozen=True):
    rules: tuple[RuleName, ...]
    patterns: tuple[tuple[str, str], ...] = ()  # a name and a regular expression
    before: Before = "storage"


EVERY_RULE = Redaction(get_args(RuleName))


class Policy(msgspec.Struct, frozen=True):
    redaction: Redaction | None = None
    spans_s: float | None = None
    annotations_s: float | None = None
    held_until_s: float = 0  # nothing expires before this time, so that a slip in an edit can be put right
    attributes: tuple[tuple[str, tuple[str, ...]], ...] = ()  # a column, and the user's own attributes that hold it
    prices: tuple[OwnPrice, ...] = ()

    def own_ids(self) -> dict[str, str]:
        """The user's own attributes that name a user or a session, each with its column."""
        return {key: column for column, keys in self.attributes if column in PERSONAL_IDS for key in keys}

    def ages(self) -> dict[TableName, float]:
        ages: dict[TableName, float | None] = {
            "logs": self.spans_s,
            "spans": self.spans_s,
            "annotations": self.annotations_s,
        }
        return {name: age_s for name, age_s in ages.items() if age_s}


def read_policy(folder: Folder) -> Policy:
    return policy_at(folder.path)


def policy_at(data: Path) -> Policy:
    path = data / layout.POLICY
    try:
        return msgspec.json.decode(path.read_bytes(), type=Policy)
    except FileNotFoundError:
        return Policy()
    except msgspec.DecodeError as error:  # going on without it would store what should be redacted
        raise StorageUnavailable(f"{path} is damaged ({error}): remove it, and serve with your config") from None


def write_policy(folder: Folder, policy: Policy) -> None:
    write_durably(folder.path / layout.POLICY, msgspec.json.encode(policy))
