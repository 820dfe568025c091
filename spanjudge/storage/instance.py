"""A data folder's random id, by which it knows the results that it forwarded when they come back to it."""

import secrets
from pathlib import Path

from spanjudge.storage import layout
from spanjudge.storage.durable import write_durably


def existing_instance_id(data: Path) -> str | None:
    try:
        return (data / layout.INSTANCE_ID).read_text(encoding="ascii")
    except FileNotFoundError:
        return None


def instance_id(data: Path) -> str:
    """Only the folder's one forwarder makes it, so no lock is needed."""
    if (found := existing_instance_id(data)) is None:
        write_durably(data / layout.INSTANCE_ID, (found := secrets.token_hex(16)).encode())
    return found
