"""The check that comes before an acknowledgement. What passes it, the writer can decode."""

from collections import Counter
from dataclasses import dataclass

from spanjudge.collector import otlp, otlp_json
from spanjudge.collector.conventions import normalise_log
from spanjudge.collector.limits import BadRequest
from spanjudge.collector.otlp import Message, Signal
from spanjudge.storage.inbox import Encoding, Entry

REASONS_SHOWN = 3


@dataclass(frozen=True, slots=True)
class Checked:
    """A request that can be acknowledged. `entry.count` of its spans or log records are to be stored."""

    entry: Entry
    rejected: int = 0  # malformed, which the sender is told
    ignored: int = 0  # log records that are sound, but hold no GenAI content or name no span
    message: str = ""  # why some were rejected; never quotes the request

    @property
    def counts(self) -> dict[str, int]:
        """What to add to the inbox's counters. Each span or log record is in exactly one."""
        counts = {"received": self.entry.count, "rejected": self.rejected, "ignored": self.ignored}
        return {f"{self.entry.table}_{name}": count for name, count in counts.items() if count}


def check(body: bytes, signal: Signal, encoding: Encoding, *, imported: bool = False) -> Checked:
    """Count what an export request holds. Raises `BadRequest` if none of it can be read."""
    reasons: Counter[str] = Counter()
    try:
        request = otlp.decode(body, signal, encoding)
    except BadRequest:
        if encoding != "json":
            raise
        body, left_out = otlp_json.repair(body, otlp.JSON[signal])
        reasons.update(left_out)
        request = otlp.decode(body, signal, encoding)
    count, ignored = (_count_spans(request, reasons), 0) if signal == "spans" else _count_logs(request)
    message = "; ".join(f"{times} rejected: {reason}" for reason, times in reasons.most_common(REASONS_SHOWN))
    return Checked(Entry(signal, encoding, body, count, imported), reasons.total(), ignored, message)


def _count_spans(request: Message, reasons: Counter[str]) -> int:
    count = 0
    for resource in request.resource_spans:
        for scope in resource.scope_spans:
            for span in scope.spans:
                try:
                    otlp.span_ids(span)
                    count += 1
                except ValueError as error:
                    reasons[str(error)] += 1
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
