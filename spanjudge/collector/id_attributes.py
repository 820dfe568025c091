"""The attributes that name a user or a session. Redaction gives those a pseudonym, where other text gets a mark."""

from collections.abc import Sequence
from typing import Any

from spanjudge.collector.conventions.libraries import EVERY_TABLE, sources_of
from spanjudge.collector.conventions.values import label, unquoted
from spanjudge.collector.otlp import messages as otlp
from spanjudge.privacy.policy import PERSONAL_IDS
from spanjudge.privacy.pseudonyms import StorageRedactor
from spanjudge.privacy.redaction import redacted

# Each one's column.
ID_ATTRIBUTES = {source.key: column for column, source in sources_of(EVERY_TABLE, PERSONAL_IDS)}


def id_in(value: Any) -> str | None:
    return label(unquoted(value))


def redacted_attributes(pairs: Sequence[otlp.Message], redact: StorageRedactor | None) -> dict[str, Any]:
    attributes = otlp.attributes(pairs)
    if not redact:
        return attributes
    return {redact.name(key): redacted_attribute(key, value, redact) for key, value in attributes.items()}


def redacted_attribute(key: str, value: Any, redact: StorageRedactor) -> Any:
    if (key in ID_ATTRIBUTES or key in redact.own_ids) and (id := id_in(value)):
        return value if (hidden := redact.id(id)) == id else hidden
    return redacted(value, redact.text, key)
