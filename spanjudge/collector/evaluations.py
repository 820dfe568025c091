"""Takes `gen_ai.evaluation.result` events, which come as log records or span events, as annotations."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from spanjudge.collector.conventions.values import Attributes, count, first, label, number, text, word
from spanjudge.collector.otlp import messages as otlp
from spanjudge.collector.otlp.messages import Message
from spanjudge.storage.annotations import FROM_EVENT, Annotation
from spanjudge.storage.deduplication import Deduplicator
from spanjudge.storage.folder import Folder
from spanjudge.storage.instance import existing_instance_id

EVENT = "gen_ai.evaluation.result"

_RESULT_KEYS = tuple(f"gen_ai.evaluation.{key}" for key in ("name", "score.value", "score.label", "explanation"))
_SESSION_KEYS = ("session.id", "gen_ai.conversation.id")
_NOT_METADATA = frozenset({*_RESULT_KEYS, *_SESSION_KEYS, "event.name", "log.record.uid", "spanjudge.instance"})
_INSTANCE_ID = re.compile(r"[0-9a-f]{32}")
_canonical = msgspec.json.Encoder(order="sorted").encode


def may_hold_evaluations(body: bytes) -> bool:
    """Whether a request that needs no check is worth decoding for them."""
    return EVENT.encode() in body


def of_span(trace_id: str, span_id: str, events: Iterable[Message]) -> Iterator[Annotation]:
    """An event that is no result is passed over. It is still among its span's `events`."""
    for event in events:
        if event.name == EVENT:
            try:
                yield _annotation(trace_id, span_id, event.time_unix_nano, otlp.attributes(event.attributes))
            except ValueError:
                continue


def of_record(record: Message, attributes: Attributes) -> Annotation:
    """Raises `ValueError`, with a reason for the sender."""
    trace_id = otlp.hex_id(record.trace_id, otlp.TRACE_ID_BYTES)
    span_id = otlp.hex_id(record.span_id, otlp.SPAN_ID_BYTES)
    body = otlp.plain(record.body)
    return _annotation(
        None if trace_id == otlp.NO_TRACE else trace_id,
        None if span_id == otlp.NO_SPAN else span_id,
        record.time_unix_nano or record.observed_time_unix_nano,
        body | attributes if isinstance(body, dict) else attributes,
    )


def _annotation(trace_id: str | None, span_id: str | None, time_ns: int, stated: Attributes) -> Annotation:
    name, score, verdict, explanation = map(stated.get, _RESULT_KEYS)
    if not (name := label(name)):
        raise ValueError("an evaluation result has no gen_ai.evaluation.name")
    # Whoever may send spans must not be able to pass for a person, whose labels win over the monitors' results.
    result = Annotation(
        name=name,
        annotator="llm" if stated.get("spanjudge.annotator") == "llm" else "code",
        identifier=_identifier(word(stated.get("spanjudge.instance"))),
        explanation=text(explanation),
        metadata={key: value for key, value in stated.items() if key not in _NOT_METADATA},
        **_target(trace_id, span_id, stated),
    )
    if failure := text(stated.get("error.type")):
        result.status, result.explanation = "error", result.explanation or failure
    else:
        result.score, result.label = number(int(score) if type(score) is bool else score), text(verdict)
        if score is not None and result.score is None:
            raise ValueError("an evaluation result's score is not a finite number")
        if result.score is None and not (result.label or result.explanation):
            raise ValueError("an evaluation result has no score, label or explanation")
    sameness = _canonical([result, time_ns, stated.get("log.record.uid")])
    result.digest = int.from_bytes(hashlib.blake2b(sameness, digest_size=8).digest(), signed=True)
    return result


def _target(trace_id: str | None, span_id: str | None, stated: Attributes) -> dict[str, Any]:
    """The narrowest that the event names, unless another spanjudge says which scope it judged."""
    scope, position = stated.get("spanjudge.scope"), count(stated.get("spanjudge.position"))
    if span_id and scope == "document" and position is not None:
        return {"scope": "document", "trace_id": trace_id, "span_id": span_id, "position": position}
    if span_id and scope in (None, "span"):
        return {"scope": "span", "trace_id": trace_id, "span_id": span_id}
    if trace_id and scope in (None, "trace"):
        return {"scope": "trace", "trace_id": trace_id}
    if (session_id := label(first(stated, _SESSION_KEYS))) and scope in (None, "session"):
        return {"scope": "session", "session_id": session_id}
    raise ValueError("an evaluation result names no span, trace or session")


def _identifier(instance_id: str) -> str:
    return f"{FROM_EVENT}:{instance_id}" if _INSTANCE_ID.fullmatch(instance_id) else FROM_EVENT


class ResentEvaluations:
    """Drops the events and imported results that are stored already, and what this folder's own `forward` sent."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._deduplicator = Deduplicator(folder.tables["annotations"], ["digest"], "seq")
        self.columns = folder.tables["annotations"].schema.names

    def unseen(self, rows: pa.Table) -> pa.Table:
        from_outside = pc.starts_with(pc.field("identifier"), FROM_EVENT) | pc.field("imported")
        is_event = from_outside & pc.field("digest").is_valid()
        is_event &= pc.field("target_seq").is_null()  # else its digest is of its inputs, which others may share
        if not (events := rows.filter(is_event)).num_rows:
            return rows
        if own := existing_instance_id(self._folder.path):
            events = events.filter(pc.field("identifier") != _identifier(own))
        fresh = self._deduplicator.unseen(events) if events.num_rows else events
        return rows.filter(~is_event | pc.field("seq").isin(fresh["seq"]))
