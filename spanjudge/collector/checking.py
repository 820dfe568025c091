"""The check that comes before an acknowledgement. What passes it, the writer can decode."""

from collections import Counter
from dataclasses import dataclass

from spanjudge.collector.conventions import normalise_log
from spanjudge.collector.limits import MAX_REPEATED_BYTES, TooLarge
from spanjudge.collector.otlp import messages as otlp
from spanjudge.collector.otlp.messages import Message, Signal
from spanjudge.storage.inbox import Encoding, Entry

REASONS_SHOWN = 3


@dataclass(frozen=True, slots=True)
class Checked:
    """A request that can be acknowledged. Each of its spans or log records is in one of the three counts."""

    entry: Entry
    received: int  # to be stored; if there are none, the entry need not be kept
    rejected: int  # malformed, which the sender is told
    ignored: int  # log records that name no span or hold no GenAI content
    message: str  # why some were rejected; never quotes the request

    @property
    def counts(self) -> dict[str, int]:
        """What to add to the inbox's counters."""
        counts = {"received": self.received, "rejected": self.rejected, "ignored": self.ignored}
        return {f"{self.entry.table}_{name}": count for name, count in counts.items() if count}


def check(body: bytes, signal: Signal, encoding: Encoding, *, imported: bool = False) -> Checked:
    """Count what an export request holds. Raises `BadRequest` if none of it can be read."""
    reasons: Counter[str] = Counter()
    body, request = otlp.decode_untrusted(body, signal, encoding, reasons)
    received, ignored = (_count_spans(request, reasons), 0) if signal == "spans" else _count_logs(request)
    entry = Entry(signal, encoding, body, received + ignored, imported)
    message = "; ".join(f"{times} rejected: {reason}" for reason, times in reasons.most_common(REASONS_SHOWN))
    return Checked(entry, received, reasons.total(), ignored, message)


def _count_spans(request: Message, reasons: Counter[str]) -> int:
    count = repeated_bytes = 0
    for outer in request.resource_spans:
        resource_bytes = outer.resource.ByteSize() + len(outer.schema_url)
        for inner in outer.scope_spans:
            repeated_bytes += (resource_bytes + inner.scope.ByteSize() + len(inner.schema_url)) * (
                len(inner.spans) or 1
            )
            for span in inner.spans:
                try:
                    otlp.span_ids(span)
                    count += 1
                except ValueError as error:
                    reasons[str(error)] += 1
    if repeated_bytes > MAX_REPEATED_BYTES:
        limit = f"{MAX_REPEATED_BYTES >> 20} MiB"
        raise TooLarge(f"the resource, stored with each span, would take more than {limit}; send smaller batches")
    return count


def _count_logs(request: Message) -> tuple[int, int]:
    wanted = Counter(_is_wanted(record) for record in otlp.log_records(request))
    return wanted[True], wanted[False]


def _is_wanted(record: Message) -> bool:
    try:
        otlp.record_ids(record)
    except ValueError:
        return False
    attributes = otlp.attributes(record.attributes)
    try:
        return normalise_log(otlp.event_name(record, attributes), otlp.plain(record.body), attributes) is not None
    except Exception:  # the writer keeps such a record raw, and logs why
        return True
