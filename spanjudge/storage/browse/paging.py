"""Finds a page of a list of spans, traces or sessions, from narrow columns alone.

A cursor holds the last row's place in the order, and how far the tables reached when the first page was read. Later
pages see nothing newer, so a late span or a new turn cannot move a row from one page to another.
"""

import base64
from dataclasses import dataclass, field
from typing import Annotated, Literal

import msgspec
import pyarrow as pa

from spanjudge.errors import UsageError
from spanjudge.storage.browse.annotations import Unit, concerning, scores_sql
from spanjudge.storage.browse.usage import Counted, counted_usage
from spanjudge.storage.filters import Filter
from spanjudge.storage.lookup import members, session_members
from spanjudge.storage.parts import PART_BYTES, large_bytes
from spanjudge.storage.reader import Reader, Row
from spanjudge.storage.views import SESSION_ID, TRACE_DURATION_NS, TRACE_START_NS, literal
from spanjudge.storage.within import Among, Between, Within

Sort = Literal["time", "duration", "tokens", "cost", "score"]

NEAREST_SPANS = 1_000  # are searched first, then more, which spares most lists by time a full pass
MAX_NEAREST_SPANS = 40_000

_EARLIEST_NS, _LATEST_NS = -(2**63), 2**63 - 1
_TOKENS = "coalesce(prompt_tokens::HUGEINT + completion_tokens, prompt_tokens, completion_tokens)"
_OF_SPAN = {"time": "start_ns", "duration": "duration_ms", "tokens": _TOKENS, "cost": "cost_usd"}
# A sum's last digits depend on the order of its terms, and a cursor must find its row's rank again.
_ROUNDED = "round({}::DOUBLE, 9)"

Natural = Annotated[int, msgspec.Meta(ge=0, le=_LATEST_NS)]


@dataclass(frozen=True)
class Wanted:
    """The spans, traces or sessions that have a span of the project which meets the condition.

    The times bound when a span or a trace started. A session needs one such trace.
    """

    unit: Unit
    where: Filter = field(default_factory=Filter)
    project: str | None = None
    since_ns: int = _EARLIEST_NS
    until_ns: int = _LATEST_NS  # inclusive

    @property
    def span_filter(self) -> Filter:
        """All the spans of what is wanted."""
        if self.unit == "span":
            return self.where.narrowed(Filter(f"{self._in_project} AND {self._in_time('start_ns')}"))
        listed = f"SELECT id FROM ({self.ranked('time')})"
        if self.unit == "session":
            listed = f"SELECT trace_id FROM session_of_trace WHERE session_id IN ({listed})"
        return Filter(f"trace_id IN ({listed})")

    def ranked(self, sort: Sort, counted: Counted | None = None) -> str:
        """SQL with each one's `id`, and the `rank` by which it sorts. A session's time is that of its last turn."""
        if self.unit == "span":
            where = self.span_filter
            return f"SELECT seq AS id, {_OF_SPAN[sort]} AS rank FROM {where.source} WHERE {where.sql}"
        rank = {"time": TRACE_START_NS, "duration": f"({TRACE_DURATION_NS}) / 1e6"}.get(sort)
        rank = rank or f"sum(CASE WHEN {counted.sql if counted else 'true'} THEN {_OF_SPAN[sort]} END)"
        if self.unit == "trace":
            return f"""SELECT trace_id AS id, {rank} AS rank FROM span_rows
                       WHERE {self._matches} GROUP BY 1 HAVING {self._is_wanted}"""
        return self._sessions(f"({self._turns(rank)})", "max" if sort == "time" else "sum")

    def scored(self, name: str) -> str:
        """The same, by the score of a result."""
        first, listed = "", self.ranked("time")
        if self.unit == "session":  # in place of the view that the scores use, so that one pass serves both
            first = f"WITH session_of_trace AS MATERIALIZED ({self._turns('0')})"
            listed = self._sessions("session_of_trace", "max")
        scores = scores_sql(self.unit, [name])
        return f"{first} SELECT id, score AS rank FROM ({listed}) LEFT JOIN ({scores}) USING (id)"

    def _turns(self, rank: str) -> str:
        return f"""SELECT trace_id, {SESSION_ID} AS session_id, {rank} AS rank, {self._is_wanted} AS is_wanted
                   FROM span_rows GROUP BY 1"""

    def _sessions(self, turns: str, total: str) -> str:
        return f"""SELECT session_id AS id, {total}(rank) AS rank FROM {turns}
                   WHERE session_id IS NOT NULL GROUP BY 1 HAVING bool_or(is_wanted AND {self._matches})"""

    @property
    def _matches(self) -> str:
        matching = f"""SELECT trace_id FROM {self.where.source}
                       WHERE {self.where.sql} AND {self._in_project} AND start_ns >= {self.since_ns:d}"""
        return "true" if self.where.sql == "true" else f"trace_id IN ({matching})"

    @property
    def _is_wanted(self) -> str:
        return f"bool_or({self._in_project}) AND {self._in_time(TRACE_START_NS)}"

    @property
    def _in_project(self) -> str:
        return "true" if self.project is None else f"project = {literal(self.project)}"

    def _in_time(self, start_ns: str) -> str:
        is_open = (self.since_ns, self.until_ns) == (_EARLIEST_NS, _LATEST_NS)
        return "true" if is_open else f"{start_ns} BETWEEN {self.since_ns:d} AND {self.until_ns:d}"


class Cursor(msgspec.Struct, array_like=True, frozen=True):
    order: str  # what it is a place in
    last_span: Natural  # these two: the `seq` that each table had reached
    last_annotation: Natural
    place: Natural = 0  # how many rows lie before it
    rank: Annotated[int, msgspec.Meta(ge=_EARLIEST_NS, le=_LATEST_NS)] | float | None = None
    id: Natural | str | None = None  # None at the start of the list
    backwards: bool = False

    def __str__(self) -> str:
        return base64.urlsafe_b64encode(msgspec.json.encode(self)).decode().rstrip("=")

    def at(self, row: Row, place: int, *, backwards: bool = False) -> "Cursor":
        return Cursor(self.order, self.last_span, self.last_annotation, place, row["rank"], row["id"], backwards)


@dataclass(frozen=True)
class Paging:
    sort: Sort = "time"
    descending: bool = True
    limit: int = 50
    offset: int = 0
    cursor: str | None = None
    score: str | None = None  # the name of the result to sort by


@dataclass(frozen=True)
class FoundPage:
    rows: list[Row]  # each has an `id` and a `rank`
    place: int  # of the first in the whole list, from 0
    has_earlier: bool
    has_later: bool
    start: Cursor

    def first(self, count: int) -> "FoundPage":
        return FoundPage(
            self.rows[:count], self.place, self.has_earlier, self.has_later or count < len(self.rows), self.start
        )

    @property
    def next(self) -> Cursor | None:
        return self.start.at(self.rows[-1], self.place + len(self.rows)) if self.has_later and self.rows else None

    @property
    def previous(self) -> Cursor | None:
        return self.start.at(self.rows[0], self.place, backwards=True) if self.has_earlier and self.rows else None


def find_page(reader: Reader, wanted: Wanted, paging: Paging) -> FoundPage:
    now = Cursor(
        f"{wanted.unit} {paging.sort} {paging.descending:d}",
        reader.folder.tables["spans"].newest_seq(),
        reader.folder.tables["annotations"].newest_seq(),
    )
    cursor = _read_cursor(paging, now) if paging.cursor else now
    descending = paging.descending != cursor.backwards
    direction = "DESC" if descending else "ASC"
    sums_usage = wanted.unit != "span" and paging.sort in ("tokens", "cost")
    counted = counted_usage(reader, cursor.last_span) if sums_usage else None
    start = f"FROM ({_ranked(wanted, paging, counted)}) WHERE {_beyond(cursor, descending)}"
    needed = paging.offset + paging.limit + 1  # one more shows whether there is a next page
    end = f"""ORDER BY rank {direction} NULLS {"FIRST" if cursor.backwards else "LAST"}, id {direction} LIMIT"""
    rows = None
    if paging.sort == "time":
        rows = _nearest(reader, wanted, cursor, descending, (start, end), needed)
    elif paging.sort == "score" and paging.score and wanted.unit == "trace":
        rows = _first_scored(reader, wanted, paging.score, cursor, descending, (start, end), needed)
    if rows is None:
        within: Within = {"spans": Between(0, cursor.last_span), "annotations": Between(0, cursor.last_annotation)}
        given = counted.given if counted else None
        rows = reader.table(f"{start} {end} {needed}", within=within if paging.cursor else None, given=given)
    has_more, found = len(rows) == needed, rows.slice(paging.offset, paging.limit).to_pylist()
    if cursor.backwards:
        return FoundPage(found[::-1], max(cursor.place - len(found), 0), has_more, True, cursor)
    place = cursor.place + paging.offset
    return FoundPage(found, place, place > 0, has_more, cursor)


def _read_cursor(paging: Paging, now: Cursor) -> Cursor:
    if paging.offset:
        raise UsageError("give a cursor or an offset, not both")
    try:
        cursor = msgspec.json.decode(base64.urlsafe_b64decode(f"{paging.cursor}=="), type=Cursor)
    except (ValueError, msgspec.DecodeError):
        cursor = None
    if cursor is None or cursor.order != now.order:
        raise UsageError("the cursor is not one of this list in this order; start again without it")
    return cursor


def _ranked(wanted: Wanted, paging: Paging, counted: Counted | None) -> str:
    if paging.sort == "time":
        return wanted.ranked("time")
    if paging.sort != "score":
        ranked = wanted.ranked(paging.sort, counted)
    elif paging.score:
        ranked = wanted.scored(paging.score)
    else:
        raise UsageError("to sort by score, give the result's name as `score`")
    return f"SELECT id, {_ROUNDED.format('rank')} AS rank FROM ({ranked})"


def _beyond(cursor: Cursor, descending: bool) -> str:
    """Rows without a rank are at the end of the list, in either order."""
    if cursor.id is None:
        return "true"
    past = "<" if descending else ">"
    by_id = f"id {past} {literal(str(cursor.id))}"
    if cursor.rank is None:
        return f"(rank IS NOT NULL OR {by_id})" if cursor.backwards else f"rank IS NULL AND {by_id}"
    by_rank = f"rank {past}= '{cursor.rank!r}' AND (rank <> '{cursor.rank!r}' OR {by_id})"
    return by_rank if cursor.backwards else f"({by_rank} OR rank IS NULL)"


def _nearest(
    reader: Reader, wanted: Wanted, cursor: Cursor, descending: bool, query: tuple[str, str], needed: int
) -> pa.Table | None:
    """The first rows by time, if they are among the spans nearest to where the page begins.

    A row's rank is the start of one of its spans. So the spans of a stretch of time lead to every row that ranks in it.
    """
    low, high = wanted.since_ns, _LATEST_NS if wanted.unit == "session" else wanted.until_ns
    if cursor.rank is not None:
        low, high = (low, min(high, int(cursor.rank))) if descending else (max(low, int(cursor.rank)), high)
    count = max(NEAREST_SPANS, 10 * needed)
    while count <= MAX_NEAREST_SPANS:
        near = reader.table(
            f"SELECT trace_id, start_ns FROM span_rows ORDER BY start_ns {'DESC' if descending else ''} LIMIT {count}",
            within={"spans": _stretch(reader, low, high, count, descending)},
        )
        if (within := _around(reader, wanted, cursor, near)) is None:
            return None
        is_all = len(near) < count
        inside = "true" if is_all else f"rank {'>' if descending else '<'} {near['start_ns'][-1].as_py():d}"
        rows = reader.table(f"{query[0]} AND {inside} {query[1]} {needed}", within=within)
        if is_all or len(rows) == needed:
            return rows
        # In dense traffic, the nearest spans may all be of traces that began earlier. That says nothing of a filter.
        is_dense = wanted.where.sql == "true" and len(rows) < needed // 3
        count = 6 * count if is_dense else 2 * count * needed // max(len(rows), 1)
    return None


def _first_scored(
    reader: Reader, wanted: Wanted, name: str, cursor: Cursor, descending: bool, query: tuple[str, str], needed: int
) -> pa.Table | None:
    """The first traces by score, if the results say which those are without a look at the spans."""
    lacks_trace = reader.rows("SELECT 1 FROM annotation_rows WHERE name = ? AND trace_id IS NULL LIMIT 1", [name])
    if lacks_trace or (cursor.id is not None and cursor.rank is None):
        return None
    scored = f"SELECT id, {_ROUNDED.format('score')} AS rank FROM ({scores_sql('trace', [name])}) WHERE score NOT NULL"
    first = reader.table(
        f"SELECT id FROM (FROM ({scored}) WHERE {_beyond(cursor, descending)} {query[1]} {4 * needed})",
        within={"spans": Among([]), "annotations": Between(0, cursor.last_annotation)},
    )
    for count in (needed, 4 * needed):  # some may be of another project or time, or not match
        seqs = [seq for seq in members(reader, "trace", first["id"][:count].to_pylist()) if seq <= cursor.last_span]
        if len(first) < needed or _filters_large(reader, wanted, seqs):
            return None
        within = concerning(reader, seqs, until=cursor.last_annotation)
        if len(rows := reader.table(f"{query[0]} {query[1]} {needed}", within=within)) == needed:
            return rows
    return None


def _stretch(reader: Reader, low: int, high: int, count: int, descending: bool) -> Between:
    """As little of the time from `low` to `high` as the files' bounds show to hold that many spans."""
    bounds = [(*file.bounds["start_ns"], file.rows) for file in reader.folder.tables["spans"].files()]
    inside = [(first, last, rows) for first, last, rows in bounds if low <= first and last <= high]
    for first, last, rows in sorted(inside, key=lambda file: -file[0] if descending else file[1]):
        if (count := count - rows) <= 0:
            return Between(first, high, "start_ns") if descending else Between(low, last, "start_ns")
    return Between(low, high, "start_ns")


def _around(reader: Reader, wanted: Wanted, cursor: Cursor, near: pa.Table) -> Within | None:
    """All that the rows of these spans depend on, as it was when the first page was read."""
    seqs = members(reader, "trace", near["trace_id"].unique().to_pylist())
    if wanted.unit == "session":
        seqs = session_members(reader, seqs)
    seqs = [seq for seq in seqs if seq <= cursor.last_span]
    if _filters_large(reader, wanted, seqs):
        return None
    return concerning(reader, seqs, until=cursor.last_annotation) if wanted.where.joins else {"spans": Among(seqs)}


def _filters_large(reader: Reader, wanted: Wanted, seqs: list[int]) -> bool:
    """Narrowing to these spans is a join, which may hold all that the filter reads of them. A full pass streams it."""
    return wanted.where.sql != "true" and large_bytes(reader, seqs) > PART_BYTES
