"""An exported log record keeps its id, which cannot be worked out again, so that its original is known as the same."""

import re
from typing import Any

from spanjudge.collector.otlp.messages import Message

RECORD_ID_KEY = "spanjudge.record_id"


def pop_exported_id(record: Message, attributes: dict[str, Any]) -> str | None:
    """Takes it out of `attributes`, but reads it from the record, where redaction has not changed it."""
    if attributes.pop(RECORD_ID_KEY, None) is None:
        return None
    id: str = record.attributes[-1].value.string_value or ""
    return id if re.fullmatch("[0-9a-f]{32}", id) else None
