"""Cuts the texts that are too long for a list or a page, such as inline images, and says so."""

from typing import Any

import msgspec

from spanjudge.storage.reader import Row

MAX_CHARS = 100_000
KEPT_CHARS = 2_000


def cut_row(row: Row) -> Row:
    """The row with its long texts cut, at any depth. If there were any, `cut` names their columns."""
    if len(msgspec.json.encode(row)) <= MAX_CHARS:  # far quicker than a walk through it
        return row
    short = cut(row)
    names = [name for name, value in row.items() if short[name] is not value and short[name] != value]
    return short | {"cut": names} if names else row


def cut(value: Any) -> Any:
    if isinstance(value, str) and len(value) > MAX_CHARS:
        return f"{value[:KEPT_CHARS]}… [cut]"
    if isinstance(value, dict):
        return {key: cut(each) for key, each in value.items()}
    return list(map(cut, value)) if isinstance(value, list) else value
