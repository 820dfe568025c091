"""Lists of spans, traces and sessions, and single ones, the same for the pages and the API."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import Query
from pydantic import BaseModel, Field

from spanjudge.errors import NotFound
from spanjudge.scheduler.selection import Window
from spanjudge.storage.browse import lists as browse
from spanjudge.storage.browse.lists import Paging, Sort
from spanjudge.storage.filters import Filter, parse_filter
from spanjudge.storage.lookup import members
from spanjudge.storage.reader import Reader, Row
from spanjudge.text import normal_id

MAX_LIMIT = 1_000
MAX_OFFSET = 1_000_000

Limit = Annotated[int, Query(ge=1, le=MAX_LIMIT)]
Offset = Annotated[int, Query(ge=0, le=MAX_OFFSET)]


class Rows(BaseModel):
    data: list[Row]


class RowPage(Rows):
    next_offset: int | None = Field(description="The `offset` of the next page, if there is one.")


class Selection(BaseModel):
    """Which spans. A trace or session is selected when any of its spans is."""

    project: str | None = None
    where: str | None = Field(default=None, description="A filter.", examples=["kind = 'LLM'"])
    search: str | None = Field(default=None, description="Words in the name, input or output, or an id.")
    since: str | None = Field(default=None, description="An age, or an ISO date or time.", examples=["24h"])
    until: str | None = Field(default=None, examples=["2040-01-31T09:00"])

    @property
    def window(self) -> Window:
        return Window.parse(self.since or None, self.until or None)

    @property
    def filter(self) -> Filter:
        where = parse_filter(self.where)
        if self.search:
            where = where.narrowed(parse_filter(browse.search_filter(self.search)))
        return browse.narrowed(where, self.project or None, self.window.sql)


class Listing(Selection):
    sort: Sort = "time"
    order: Literal["asc", "desc"] = "desc"
    limit: int = Field(default=50, ge=1, le=MAX_LIMIT)
    offset: int = Field(default=0, ge=0, le=MAX_OFFSET)

    @property
    def paging(self) -> Paging:
        return Paging(self.sort, self.order == "desc", self.limit, self.offset)


@dataclass(frozen=True)
class Page:
    rows: list[Row]
    next_offset: int | None
    seqs: list[int]  # of every span behind the rows


def next_offset(offset: int, limit: int, total: int) -> int | None:
    return offset + limit if offset + limit < total else None


def span_page(reader: Reader, listing: Listing, *, brief: bool) -> Page:
    found = browse.find_spans(reader, listing.filter, listing.paging)
    seqs = found[: listing.limit]
    rows, count = (browse.spans(reader, seqs, brief=True), len(seqs)) if brief else browse.cut_spans(reader, seqs)
    return _page(listing.model_copy(update={"limit": count}), found, "seq", rows, seqs[:count])


def trace_page(reader: Reader, listing: Listing, *, brief: bool) -> Page:
    found = browse.find_traces(reader, listing.filter, listing.paging)
    seqs = members(reader, "trace", found[: listing.limit])
    rows = browse.traces(reader, seqs, text_chars=browse.PREVIEW_CHARS) if brief else browse.traces(reader, seqs)
    if listing.sort == "time":  # they were found by their newest span, and show when they started
        started = [row["trace_id"] for row in rows]
        found[: listing.limit] = started[::-1] if listing.order == "desc" else started
    return _page(listing, found, "trace_id", rows, seqs)


def session_page(reader: Reader, listing: Listing) -> Page:
    found = browse.find_sessions(reader, listing.filter, listing.paging)
    seqs = members(reader, "session", found[: listing.limit])
    return _page(listing, found, "session_id", browse.sessions(reader, seqs), seqs)


def seqs_of(reader: Reader, unit: Literal["trace", "session"], id: str) -> list[int]:
    if seqs := members(reader, unit, [normal_id(id)] if unit == "trace" else reader.stored_forms(id)):
        return seqs
    raise NotFound(f"no stored {unit} has the id {id!r:.80}; it may not have arrived yet, or it was deleted")


def seq_of_span(reader: Reader, trace_seqs: Sequence[int], span_id: str) -> int:
    if seqs := browse.seqs_of_spans(reader, [normal_id(span_id)], trace_seqs):
        return seqs[0]
    raise NotFound(f"the trace has no span {span_id!r:.80}")


def _page(listing: Listing, found: Sequence[object], key: str, rows: list[Row], seqs: list[int]) -> Page:
    by_key = {row[key]: row for row in rows}
    ordered = [by_key[each] for each in found[: listing.limit] if each in by_key]
    return Page(ordered, listing.offset + listing.limit if len(found) > listing.limit else None, seqs)
