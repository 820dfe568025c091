"""Collects the spans, log records and results of a file's records, until there are enough for a request."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import msgspec
from pydantic import TypeAdapter, ValidationError

from spanjudge.collector.checking import Checked, check
from spanjudge.collector.formats.cells import Record
from spanjudge.collector.logged_results import ImportedResult, consistent
from spanjudge.storage.schema import PROJECT_KEY
from spanjudge.text import jsonable, plural, well_formed

FULL_BYTES = 2 << 20

_RESULT = TypeAdapter(ImportedResult)


@dataclass
class ImportedResults:
    """Annotations that came from a file, and what the user should know of it."""

    results: list[ImportedResult]
    warnings: list[str] = field(default_factory=list)


class Batch:
    def __init__(self, project: str | None = None) -> None:
        self._project = project
        self._spans: dict[tuple[bytes, bytes], list[bytes]] = defaultdict(list)
        self._logs: list[bytes] = []
        self._results: list[ImportedResult] = []
        self._size = 0
        self._warnings: Counter[tuple[str, str]] = Counter()

    def resource(self, attributes: Record | None = None) -> Record:
        """For a span of another tool, whose export may not name its project."""
        return {"resource": {"attributes": pairs((attributes or {}) | {PROJECT_KEY: self._project}, absent=False)}}

    def span(self, span: Record, resource: Record, scope: Record | None = None) -> None:
        """Each is OTLP/JSON. `resource` and `scope` are the messages around the span, without their lists."""
        origin, encoded = (_json(resource), _json(scope or {"scope": {}})), _json(span)
        self._spans[origin].append(encoded)
        self._size += len(encoded) + sum(map(len, origin))

    def log(self, record: Record) -> None:
        self._logs.append(encoded := _json(record))
        self._size += len(encoded)

    def result(self, result: Record) -> None:
        self._results.append(checked := checked_result(result))
        self._size += len(_json(checked))

    def warn(self, noun: str, problem: str) -> None:
        """Counts one record that has this problem."""
        self._warnings[noun, problem] += 1

    def take_if_full(self) -> Iterable[Checked | ImportedResults]:
        return self._take() if self._size >= FULL_BYTES else ()

    def _take(self) -> Iterator[Checked | ImportedResults]:
        spans, logs, results = self._spans, self._logs, self._results
        self._spans, self._logs, self._results, self._size = defaultdict(list), [], [], 0
        if spans:
            groups = (
                _with_list(resource, b"scopeSpans", [_with_list(scope, b"spans", own)])
                for (resource, scope), own in spans.items()
            )
            yield check(b'{"resourceSpans":[%b]}' % b",".join(groups), "spans", "json", imported=True)
        if logs:
            body = b'{"resourceLogs":[{"scopeLogs":[{"logRecords":[%b]}]}]}' % b",".join(logs)
            yield check(body, "logs", "json", imported=True)
        if results:
            yield ImportedResults(results)

    def finish(self) -> Iterator[Checked | ImportedResults]:
        yield from self._take()
        if self._warnings:
            yield ImportedResults(
                [], [f"{plural(count, noun)}: {text}" for (noun, text), count in self._warnings.items()]
            )


def checked_result(result: Record) -> ImportedResult:
    """Raises `ValueError` for what no annotation may hold."""
    if isinstance(score := result.get("score"), float) and not math.isfinite(score):
        raise ValueError("an annotation's score is not a finite number")
    plain = msgspec.json.decode(_json({key: value for key, value in result.items() if value is not None}))
    try:
        return consistent(_RESULT.validate_python(plain))
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise ValueError(f"an annotation's {'.'.join(map(str, error['loc']))}: {error['msg']}") from None


def span_of(
    ids: tuple[str, str, str | None], name: Any, times: tuple[int, int], attributes: Record, **others: Any
) -> Record:
    """An OTLP/JSON span. `ids` are those of its trace, itself and its parent."""
    return {
        "traceId": ids[0],
        "spanId": ids[1],
        "parentSpanId": ids[2] or "",
        "name": "" if name is None else str(name),
        "startTimeUnixNano": times[0],
        "endTimeUnixNano": times[1],
        "attributes": pairs(attributes, absent=False),
    } | others


def status_of(code: str | None, message: Any) -> Record:
    if (code := (code or "UNSET").strip().upper()) not in ("OK", "ERROR", "UNSET"):
        raise ValueError(f"the status {code!r:.60} is not OK, ERROR or UNSET")
    return {"code": code, "message": "" if message is None else str(message)}


def event_of(name: Any, time_ns: int, attributes: Record) -> Record:
    return {"name": str(name or ""), "timeUnixNano": time_ns, "attributes": pairs(attributes)}


def pairs(attributes: Record | Iterable[tuple[str, Any]], *, absent: bool = True) -> list[Record]:
    """Without `absent`, a key whose value is None is left out."""
    items = attributes.items() if isinstance(attributes, dict) else attributes
    return [{"key": str(key), "value": any_value(value)} for key, value in items if absent or value is not None]


def any_value(value: Any) -> Record:
    if isinstance(value, str):
        return {"stringValue": value}
    if value is None:
        return {}
    if isinstance(value, bool):
        return {"boolValue": value}
    if isinstance(value, int):
        return {"intValue": str(value)}
    if isinstance(value, float | Decimal):
        return {"doubleValue": float(value) if math.isfinite(value) else json.dumps(float(value))}
    if isinstance(value, dict):
        return {"kvlistValue": {"values": pairs(value)}}
    if isinstance(value, list | tuple):
        return {"arrayValue": {"values": [any_value(item) for item in value]}}
    return any_value(jsonable(value))


def _with_list(message: bytes, key: bytes, items: list[bytes]) -> bytes:
    return b'%b,"%b":[%b]}' % (message[:-1], key, b",".join(items))


def _json(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value, enc_hook=jsonable)
    except UnicodeEncodeError:  # half an emoji
        return well_formed(json.dumps(value, ensure_ascii=False, default=jsonable)).encode()
