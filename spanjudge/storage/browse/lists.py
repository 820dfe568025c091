"""What the pages and the API read of spans, traces and sessions.

Each read first finds the wanted `seq`s from narrow columns, and only then reads wide columns of those rows.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec
import pyarrow as pa

from spanjudge.storage.browse.annotations import concerning
from spanjudge.storage.browse.cutting import MAX_CHARS, cut_row
from spanjudge.storage.filters import Filter, quoted
from spanjudge.storage.lookup import members
from spanjudge.storage.parts import in_parts
from spanjudge.storage.reader import Among, Between, Reader, Row, Shortened, Within
from spanjudge.storage.views import HAS_USAGE, TRACE_DURATION_NS, USAGE_COUNTS, literal
from spanjudge.text import as_hex_id

Sort = Literal["time", "duration", "tokens", "cost"]

PREVIEW_CHARS = 240
PAGE_BYTES = 16 << 20  # a page of spans ends early past this
NEWEST_SPANS = 10_000  # are searched first, then ten times as many, which spares most lists a full pass

# The spans whose usage counts, as in the `traces` view.
COUNTED_SPANS = f"""(SELECT s.* FROM span_rows s LEFT JOIN usage_repeats r USING (trace_id, span_id)
                     WHERE {USAGE_COUNTS})"""

_FILTER_SIGNS = re.compile(r"(?i)[=<>\[]|\w\(|\bi?like\s+'|\bis\s+(not\s+)?null\b|\bin\s*\(|^\w+\s+between\s+\d")
_TOKENS = "coalesce(prompt_tokens::HUGEINT + completion_tokens, prompt_tokens, completion_tokens)"
_SPAN_ORDER = {"time": "start_ns", "duration": "duration_ms", "tokens": _TOKENS, "cost": "cost_usd"}
_OUTLINE = """seq, project, trace_id, span_id, parent_id, name, kind, status, start_time, start_ns, end_ns, duration_ms,
              model, prompt_tokens, completion_tokens, cost_usd, session_id"""


@dataclass(frozen=True)
class Paging:
    sort: Sort = "time"
    descending: bool = True
    limit: int = 50
    offset: int = 0

    def sql(self, tie: str) -> str:
        """Asks for one row more, to learn whether there is a next page."""
        direction = "DESC" if self.descending else "ASC"
        return f"ORDER BY rank {direction} NULLS LAST, {tie} {direction} LIMIT {self.limit + 1} OFFSET {self.offset}"


def search_filter(words: str) -> str:
    """The filter for spans that have this id, or these words in their name, input or output in any letter case."""
    if "-" not in words and (id := as_hex_id(words)):  # a UUID is more likely an order's number, in the text
        return f"{'trace_id' if len(id) == 32 else 'span_id'} = '{id}'"
    pattern = "(?i)" + re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", words).replace("\0", r"\x00")
    return " OR ".join(f"regexp_matches({column}, {quoted(pattern)})" for column in ("name", "input", "output"))


def box_filter(text: str) -> str:
    """What someone typed in the filter box: a filter, or else words to look for. Double quotes make it words."""
    text = text.strip()
    if re.fullmatch(r'"[^"]+"', text):
        return search_filter(text[1:-1])
    return text if not text or _FILTER_SIGNS.search(text) else search_filter(text)


def narrowed(where: Filter, project: str | None, window_sql: str) -> Filter:
    in_project = "true" if project is None else f"project = {literal(project)}"
    return where.narrowed(Filter(f"{in_project} AND {window_sql}"))


def has_repeated_usage(reader: Reader) -> bool:
    """Whether `COUNTED_SPANS` may differ from all spans. Only a span with children can repeat another's usage."""
    with_usage = f"SELECT hash(span_id) FROM span_rows WHERE {HAS_USAGE}"  # numbers join faster than text
    return bool(reader.rows(f"SELECT 1 FROM span_rows WHERE hash(parent_id) IN ({with_usage}) LIMIT 1"))


def find_spans(reader: Reader, where: Filter, paging: Paging) -> list[int]:
    """The `seq`s of a page of matching spans."""
    sql = f"SELECT seq, {_SPAN_ORDER[paging.sort]} AS rank FROM {where.source} WHERE {where.sql}"
    return [row["seq"] for row in _newest_first(reader, where, paging, sql, paging.sql("seq"))]


def find_traces(reader: Reader, where: Filter, paging: Paging) -> list[str]:
    """The ids of a page of traces that have a matching span. A trace's time is that of its newest such span."""
    end = f"GROUP BY trace_id {paging.sql('trace_id')}"
    if paging.sort == "time":
        sql = f"SELECT trace_id, max(start_ns) AS rank FROM {where.source} WHERE {where.sql}"
        return [row["trace_id"] for row in _newest_first(reader, where, paging, sql, end)]
    rank = TRACE_DURATION_NS if paging.sort == "duration" else f"sum({_SPAN_ORDER[paging.sort]})"
    if paging.sort != "duration" and has_repeated_usage(reader):
        matching = f"SELECT trace_id FROM {where.source} WHERE {where.sql}"
        sql = f"SELECT trace_id, {rank} AS rank FROM {COUNTED_SPANS} WHERE trace_id IN ({matching}) GROUP BY trace_id"
    else:  # one pass serves the filter and the rank
        sql = f"SELECT trace_id, {rank} AS rank FROM {where.source} GROUP BY trace_id HAVING bool_or({where.sql})"
    return [row["trace_id"] for row in reader.rows(f"{sql} {paging.sql('trace_id')}")]


def find_sessions(reader: Reader, where: Filter, paging: Paging) -> list[str]:
    """The ids of a page of the sessions that matching spans name, by the time of the newest such span."""
    sql = f"SELECT session_id, max(start_ns) AS rank FROM {where.source} WHERE {where.sql} AND session_id IS NOT NULL"
    end = f"GROUP BY session_id {paging.sql('session_id')}"
    return [row["session_id"] for row in _newest_first(reader, where, paging, sql, end)]


def spans(reader: Reader, seqs: Sequence[int], *, brief: bool = False) -> list[Row]:
    """These spans in order of start: whole, or with `brief` what a table shows."""
    columns, within = (f"{_OUTLINE}, input, output", Shortened(seqs, PREVIEW_CHARS)) if brief else ("*", Among(seqs))
    return reader.rows(f"SELECT {columns} FROM spans ORDER BY start_ns, seq", within={"spans": within})


def cut_spans(reader: Reader, seqs: Sequence[int]) -> tuple[list[Row], int]:
    """The first of these spans, in this order and with long texts cut, and how many of them a page had room for."""
    rows: list[Row] = []
    size = 0
    for part in in_parts(reader, seqs):
        if size >= PAGE_BYTES:
            return rows, part.start
        found = {row["seq"]: cut_row(row) for row in spans(reader, seqs[part])}
        rows += [found[seq] for seq in seqs[part] if seq in found]
        size += len(msgspec.json.encode(found))
    return rows, len(seqs)


def traces(reader: Reader, seqs: Sequence[int], *, text_chars: int = MAX_CHARS + 1) -> list[Row]:
    """The traces that these spans make up, oldest first. With 0 `text_chars`, no input or output is read.

    The root's attributes, which may be large, are left to its span.
    """
    columns = "* EXCLUDE (attributes)" + ("" if text_chars else " REPLACE (NULL AS input, NULL AS output)")
    within: Within = {"spans": Shortened(seqs, text_chars or 1)}
    return list(map(cut_row, reader.rows(f"SELECT {columns} FROM traces ORDER BY start_time, trace_id", within=within)))


def sessions(reader: Reader, seqs: Sequence[int]) -> list[Row]:
    return reader.rows(
        """SELECT session_id, count(*) AS turns, max(start_time) AS start_time, any_value(user_id) AS user_id,
                  count(*) FILTER (status = 'ERROR') AS errors, sum(cost_usd) AS cost_usd,
                  arg_min(input, start_time) AS input, arg_max_null(output, start_time) AS output
           FROM traces GROUP BY session_id""",
        within={"spans": Shortened(seqs, PREVIEW_CHARS)},
    )


def outline(reader: Reader, seqs: Sequence[int]) -> list[Row]:
    """These spans without their content, in order of start."""
    return reader.rows(f"SELECT {_OUTLINE} FROM span_rows ORDER BY start_ns, seq", within={"spans": Among(seqs)})


def seqs_of_spans(reader: Reader, span_ids: Sequence[str], among: Sequence[int] | None = None) -> list[int]:
    within: Within = {} if among is None else {"spans": Among(among)}
    wanted = pa.table({"id": pa.array(span_ids, pa.string())})
    sql = "SELECT seq FROM span_rows WHERE span_id IN (FROM wanted) ORDER BY seq"
    return list(reader.table(sql, within=within, given={"wanted": wanted})["seq"].to_pylist())


def count_spans(reader: Reader, where: Filter) -> int:
    return int(reader.rows(f"SELECT count(*) AS n FROM {where.source} WHERE {where.sql}")[0]["n"])


def _newest_first(reader: Reader, where: Filter, paging: Paging, start: str, end: str) -> list[Row]:
    """Run `start end`, where `start` ends in a condition. A page that the newest spans fill needs no look at others."""
    for since_ns in _ever_earlier_ns(reader) if paging.sort == "time" and paging.descending else ():
        within: Within = {"spans": Between(since_ns, column="start_ns")}
        if where.joins:  # these read the rest of a span's trace, as does a session's result
            ids = reader.table("SELECT DISTINCT trace_id FROM span_rows", within=within)["trace_id"].to_pylist()
            within = concerning(reader, members(reader, "trace", ids))
        found = reader.rows(f"{start} AND start_ns >= {since_ns:d} {end}", within=within)
        if len(found) > paging.limit:
            return found
    return reader.rows(f"{start} {end}")


def _ever_earlier_ns(reader: Reader) -> Iterator[int]:
    """Times after which only some files have spans, for as long as the store has many more."""
    files = sorted(reader.folder.tables["spans"].files(), key=lambda file: -file.bounds["start_ns"][1])
    newer, wanted, total = 0, NEWEST_SPANS, sum(file.rows for file in files)
    for file in files:
        if wanted <= newer <= total / 2:
            yield min(file.bounds["start_ns"][1] + 1, 2**63 - 1)
            wanted *= 10
        newer += file.rows
