"""Reads and rewrites requests that are kept whole: dead letters, and the inbox's entries in a backup."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, cast

import pyarrow as pa
from google.protobuf.json_format import MessageToDict, ParseDict

from spanjudge.collector.id_attributes import ID_ATTRIBUTES, id_in, redacted_attribute
from spanjudge.collector.otlp import messages as otlp
from spanjudge.privacy.policy import Policy
from spanjudge.privacy.pseudonyms import StorageRedactor
from spanjudge.privacy.redaction import redacted
from spanjudge.privacy.screening import redacted_annotations
from spanjudge.privacy.tombstones import Erased
from spanjudge.storage.annotations import decode_annotations, table_entry
from spanjudge.storage.inbox import Entry, Queued

FindErased = Callable[[pa.Table], Erased | None]  # what is erased of all that some rows name

_IDS = pa.schema([(name, pa.string()) for name in ("trace_id", "session_id", "user_id")])
_RECORDS = ("spans", "logRecords", "log_records")
_NOT_TEXT = re.compile(
    r"(?i)(?:trace|span)_?id$|unix_?nano$|count$|^(?:key|kind|code|flags|bytes_?value|severity_?number)$"
)
_TRACE_ID_LIKE = re.compile(rb"(?s)(?=[\x0a\x4a]\x10(.{16}))|(?<![0-9a-fA-F])([0-9a-fA-F]{32})(?![0-9a-fA-F])")


def ids_in(queued: Queued, policy: Policy) -> pa.Table | None:
    """The ids of each record, as `DataStore.ids` gives them. None if the request cannot be read."""
    try:
        if queued.entry.table == "annotations":
            return decode_annotations([queued]).select(["trace_id", "span_id", "session_id"])
        keys = ID_ATTRIBUTES | policy.own_ids()
        return pa.Table.from_pylist([ids for each in _records(queued.entry) for ids in _record_ids(each, keys)], _IDS)
    except Exception:  # it is here because it is odd
        return None


def trace_ids_in(body: bytes) -> set[str]:
    """All that may be a trace id, in a request that cannot be read."""
    return {raw.hex() or text.decode().lower() for raw, text in _TRACE_ID_LIKE.findall(body)}


def screened(queued: Queued, policy: Policy, redact: StorageRedactor | None, find_erased: FindErased) -> Entry:
    """The entry without what is erased, and redacted as its rows would be.

    One that cannot be read cannot be stored either. If it may hold what must not be kept, it is emptied.
    """
    entry = queued.entry
    if (ids := ids_in(queued, policy)) is None:
        erased = find_erased(pa.table({"trace_id": pa.array(trace_ids_in(entry.body), pa.string())}))
        return entry.with_body(b"") if redact or erased else entry
    if entry.table == "annotations":
        rows = redacted_annotations(decode_annotations([queued]), redact)
        erased = find_erased(rows)
        return table_entry(erased.remove_from(rows) if erased else rows)
    erased = find_erased(ids)
    if not redact and not erased:
        return entry
    try:
        return entry.with_body(_rewritten(entry, _Rewriter(redact, set(erased.traces) if erased else set())))
    except Exception:
        return entry.with_body(b"")


def _records(entry: Entry) -> Iterator[otlp.Message]:
    request = otlp.decode(entry.body, cast(otlp.Signal, entry.table), entry.encoding)
    return otlp.log_records(request) if entry.table == "logs" else otlp.spans(request)


def _record_ids(record: otlp.Message, keys: dict[str, str]) -> Iterator[dict[str, str]]:
    found: dict[str, set[str]] = {"session_id": set(), "user_id": set()}
    for pair in record.attributes:
        if pair.key in keys and (id := id_in(otlp.plain(pair.value))):
            found[keys[pair.key]].add(id)
    for session in found["session_id"] or [""]:
        for user in found["user_id"] or [""]:
            yield {"trace_id": _trace_id(record.trace_id), "session_id": session, "user_id": user}


def _trace_id(sent: object) -> str:
    return (otlp.hex_id(sent, otlp.TRACE_ID_BYTES) if isinstance(sent, str | bytes) else None) or otlp.NO_TRACE


def _rewritten(entry: Entry, rewriter: "_Rewriter") -> bytes:
    if entry.encoding == "json":
        return json.dumps(rewriter.rewrite(json.loads(entry.body))).encode()
    request = otlp.decode(entry.body, cast(otlp.Signal, entry.table), "protobuf")
    return bytes(ParseDict(rewriter.rewrite(MessageToDict(request)), type(request)()).SerializeToString())


class _Rewriter:
    """Works on OTLP's JSON form. All that is not known to be an id, a time or an enum is taken for text."""

    def __init__(self, redact: StorageRedactor | None, erased: set[str]) -> None:
        self._redact, self._erased = redact, erased

    def rewrite(self, node: Any, name: str = "", under: str = "") -> Any:
        """`name` is the node's own field, and `under` the key of the nearest key-value pair."""
        if isinstance(node, list):
            kept = (item for item in node if not (name in _RECORDS and self._is_erased(item)))
            return [self.rewrite(item, name, under) for item in kept]
        if not (redact := self._redact):
            return {key: self.rewrite(value, key) for key, value in node.items()} if isinstance(node, dict) else node
        if not isinstance(node, dict):
            return node if _NOT_TEXT.search(name) else redacted(node, redact.text)
        if isinstance(node.get("key"), str):
            under = node["key"]
            node = node | {"key": redact.name(under) if name == "attributes" else redact.text(under)}
        if name == "attributes" and isinstance(node.get("value"), dict):
            node = node | {"value": self._scalar(node["value"], lambda sent: redacted_attribute(under, sent, redact))}
        else:
            node = self._scalar(node, lambda sent: redacted(sent, redact.text, under))
        return {key: self.rewrite(value, key, under) for key, value in node.items()}

    def _is_erased(self, record: Any) -> bool:
        return isinstance(record, dict) and _trace_id(record.get("traceId", record.get("trace_id"))) in self._erased

    @staticmethod
    def _scalar(value: dict[str, Any], hide: Callable[[Any], Any]) -> dict[str, Any]:
        """A text or a number that is redacted becomes a text."""
        for kind, sent in value.items():
            if kind.lower().replace("_", "") in ("stringvalue", "intvalue", "doublevalue"):
                if kind.startswith("int") and isinstance(sent, str) and sent.lstrip("-").isdecimal():
                    sent = int(sent)
                hidden = hide(sent)
                return {kind: sent} if hidden == sent else {"stringValue": hidden}
        return value
