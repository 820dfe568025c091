"""The check that comes before an acknowledgement. What passes it, the writer can decode."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from spanjudge.collector import evaluations
from spanjudge.collector.conventions import normalise_log
from spanjudge.collector.limits import MAX_REPEATED_BYTES, TooLarge
from spanjudge.collector.otlp import messages as otlp
from spanjudge.collector.otlp.messages import Message, Signal
from spanjudge.storage.annotations import Annotation, annotation_entry
from spanjudge.storage.inbox import Encoding, Entry

REASONS_SHOWN = 3


@dataclass(frozen=True, slots=True)
class Checked:
    """A request that can be acknowledged. Each of its spans or log records is in one of the three counts,
    or is a record among the `evaluations`.
    """

    entry: Entry
    received: int  # to be stored; if there are none, the entry need not be kept
    rejected: int  # malformed, which the sender is told
    ignored: int  # log records that name no span or hold no GenAI content
    message: str  # why some were rejected; never quotes the request
    evaluations: Entry | None = None  # the annotations that its events make

    @property
    def entries(self) -> list[Entry]:
        """What to put in the inbox."""
        return [entry for entry in (self.entry if self.received else None, self.evaluations) if entry]

    @property
    def counts(self) -> dict[str, int]:
        """What to add to the inbox's counters."""
        counts = {"received": self.received, "rejected": self.rejected, "ignored": self.ignored}
        named = {f"{self.entry.table}_{name}": count for name, count in counts.items() if count}
        return named | ({"evaluations_received": self.evaluations.count} if self.evaluations else {})


def check(body: bytes, signal: Signal, encoding: Encoding, *, imported: bool = False) -> Checked:
    """Count what an export request holds. Raises `BadRequest` if none of it can be read."""
    reasons: Counter[str] = Counter()
    body, request = otlp.decode_untrusted(body, signal, encoding, reasons)
    if signal == "spans":
        (received, results), ignored = _sort_spans(request, reasons), 0
    else:
        received, ignored, results = _sort_logs(request, reasons)
    entry = Entry(signal, encoding, body, received + ignored, imported)
    message = "; ".join(f"{times} rejected: {reason}" for reason, times in reasons.most_common(REASONS_SHOWN))
    annotations = replace(annotation_entry(results), imported=imported) if results else None
    return Checked(entry, received, reasons.total(), ignored, message, annotations)


def _sort_spans(request: Message, reasons: Counter[str]) -> tuple[int, list[Annotation]]:
    """How many spans are valid, and the evaluation results among their events."""
    count = repeated_bytes = 0
    results: list[Annotation] = []
    for outer in request.resource_spans:
        resource_bytes = outer.resource.ByteSize() + len(outer.schema_url)
        for inner in outer.scope_spans:
            repeated_bytes += (resource_bytes + inner.scope.ByteSize() + len(inner.schema_url)) * (
                len(inner.spans) or 1
            )
            for span in inner.spans:
                try:
                    ids = otlp.span_ids(span)
                except ValueError as error:
                    reasons[str(error)] += 1
                    continue
                count += 1
                if events := span.events:
                    results += evaluations.of_span(*ids[:2], events)
    if repeated_bytes > MAX_REPEATED_BYTES:
        limit = f"{MAX_REPEATED_BYTES >> 20} MiB"
        raise TooLarge(f"the resource, stored with each span, would take more than {limit}; send smaller batches")
    return count, results


def _sort_logs(request: Message, reasons: Counter[str]) -> tuple[int, int, list[Annotation]]:
    """How many records hold a span's content and how many do not, and the evaluation results."""
    wanted: Counter[bool] = Counter()
    results = []
    for record in otlp.log_records(request):
        attributes = otlp.attributes(record.attributes)
        if (event_name := otlp.event_name(record, attributes)) != evaluations.EVENT:
            wanted[_is_wanted(record, event_name, attributes)] += 1
            continue
        try:
            results.append(evaluations.of_record(record, attributes))
        except ValueError as error:
            reasons[str(error)] += 1
    return wanted[True], wanted[False], results


def _is_wanted(record: Message, event_name: str, attributes: dict[str, Any]) -> bool:
    try:
        otlp.record_ids(record)
    except ValueError:
        return False
    try:
        return normalise_log(event_name, otlp.plain(record.body), attributes) is not None
    except Exception:  # the writer keeps such a record raw, and logs why
        return True
