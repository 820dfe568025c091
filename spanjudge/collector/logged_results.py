"""What a result that was made outside this folder's monitors may hold."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, NotRequired, TypeVar

import msgspec
from pydantic import AfterValidator, Field
from typing_extensions import TypedDict  # pydantic takes no other before Python 3.12

from spanjudge.storage.annotations import IDS, Annotation, Annotator, Scope, Status, annotation_table, table_entry
from spanjudge.storage.inbox import Entry
from spanjudge.storage.views.imported import with_rate
from spanjudge.text import normal_id

if TYPE_CHECKING:
    from spanjudge.storage.reader import Reader

Id = Annotated[str, AfterValidator(normal_id)]


class LoggedResult(TypedDict):
    """It has no version or monitor, so it cannot pass for a monitor's own."""

    name: Annotated[str, Field(min_length=1)]
    scope: Scope
    annotator: Annotator
    identifier: NotRequired[str]
    trace_id: NotRequired[Id | None]
    span_id: NotRequired[Id | None]
    position: NotRequired[Annotated[int, Field(ge=0, lt=2**31)] | None]
    session_id: NotRequired[str | None]
    status: NotRequired[Status]
    score: NotRequired[Annotated[float, Field(allow_inf_nan=False)] | None]
    label: NotRequired[str | None]
    explanation: NotRequired[str | None]
    metadata: NotRequired[dict[str, Any] | None]


class ImportedResult(LoggedResult):
    """From a file. It takes its place among the others by `as_of`, the microsecond at which it was made."""

    version: NotRequired[str | None]
    monitor: NotRequired[str | None]
    as_of: NotRequired[Annotated[int, Field(gt=-(2**63), lt=2**63)] | None]  # below 0 if its version was outdated
    digest: NotRequired[Annotated[int, Field(ge=-(2**63), lt=2**63)] | None]  # of a monitor's inputs
    sampled_at: NotRequired[Annotated[float, Field(ge=0, le=1)] | None]  # 0 if it was picked by hand


AnyResult = TypeVar("AnyResult", bound=LoggedResult)


def consistent(result: AnyResult) -> AnyResult:
    given = {id for id in ("trace_id", "span_id", "position") if result.get(id) is not None}
    *_, last = own = IDS[result["scope"]]
    if result.get(last) is None or not set(own[1:]) <= given <= set(own):  # a span may be named without its trace
        raise ValueError(f"an annotation of a {result['scope']} has the ids {', '.join(IDS[result['scope']])}")
    if result.get("status", "ok") != "ok" and (result.get("score"), result.get("label")) != (None, None):
        raise ValueError("only an annotation whose status is ok has a score or a label")
    return result


def imported_entry(results: Sequence[ImportedResult], now_us: int, reader: "Reader | None" = None) -> Entry:
    """With a `reader`, a monitor's result on a stored target is as if made here, so its inputs are not judged again.

    Any other has a digest of what it says, by which the writer knows it when it is imported again.
    """
    from spanjudge.storage import placing  # which loads NumPy

    annotations = list(map(_annotation, results))
    if reader:
        placing.place(reader, [each for each in annotations if each.monitor and each.digest is not None])
    for each in annotations:
        if each.target_seq is None:
            each.digest = None
            sameness = hashlib.blake2b(msgspec.json.encode(each, order="sorted"), digest_size=8)
            each.digest = int.from_bytes(sameness.digest(), signed=True)
        if each.as_of and each.as_of > 0:  # just before, so that it replaces neither its original nor a later one
            each.as_of = min(each.as_of, now_us) - 1
    rows = annotation_table(annotations)
    return replace(table_entry(placing.without_stored(reader, rows) if reader else rows), imported=True)


def _annotation(result: ImportedResult) -> Annotation:
    fields: dict[str, Any] = dict(result)
    rate = fields.pop("sampled_at", None)
    if result.get("monitor"):
        fields["metadata"] = with_rate(result.get("metadata"), rate) or None
    return Annotation(**fields)
