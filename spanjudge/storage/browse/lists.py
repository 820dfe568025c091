"""What the pages and the API read of spans, traces and sessions.

Wide columns are read only for given `seq`s, which `paging.py` or `lookup.py` have found from narrow ones.
"""

from collections.abc import Sequence
from typing import Literal

import msgspec
import pyarrow as pa

from spanjudge.storage.browse.cutting import MAX_CHARS, cut_row
from spanjudge.storage.filters import Filter
from spanjudge.storage.parts import in_parts
from spanjudge.storage.reader import Reader, Row
from spanjudge.storage.within import Among, Shortened, Within

PREVIEW_CHARS = 240
PAGE_BYTES = 16 << 20  # a page of spans ends early past this

_EXCEPTION = """json_extract_string(events, '$[*].attributes."exception.message"')[-1]"""
_OUTLINE = """seq, project, trace_id, span_id, parent_id, name, kind, status, start_time, start_ns, end_ns, duration_ms,
              model, prompt_tokens, completion_tokens, cost_usd, session_id"""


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


def sessions(reader: Reader, seqs: Sequence[int], *, text_chars: int) -> list[Row]:
    """The sessions that these spans make up, each with its first input, its last output and its last turn's start."""
    rows = reader.rows(
        """SELECT session_id, count(*) AS turns, max(start_time) AS start_time,
                  arg_min(user_id, (start_time, trace_id)) AS user_id,
                  count(*) FILTER (status = 'ERROR') AS errors, sum(cost_usd) AS cost_usd,
                  sum(duration_ms) AS duration_ms, sum(prompt_tokens) AS prompt_tokens,
                  sum(completion_tokens) AS completion_tokens, arg_min(project, start_time) AS project,
                  arg_min(input, start_time) AS input, arg_max_null(output, start_time) AS output
           FROM traces GROUP BY session_id""",
        within={"spans": Shortened(seqs, text_chars)},
    )
    return list(map(cut_row, rows))


def outline(reader: Reader, seqs: Sequence[int]) -> list[Row]:
    """These spans without their content, in order of start."""
    return reader.rows(f"SELECT {_OUTLINE} FROM span_rows ORDER BY start_ns, seq", within={"spans": Among(seqs)})


def with_input(reader: Reader, seqs: Sequence[int]) -> set[int]:
    found = reader.table("SELECT seq FROM spans WHERE input <> ''", within={"spans": Shortened(seqs, 1)})
    return set(found["seq"].to_pylist())


def matching(reader: Reader, where: Filter, seqs: Sequence[int], within: Within) -> set[int]:
    """Those of a trace's spans that match. Large ones are read a few at a time, if each can be tested alone."""
    sql = f"SELECT seq FROM {where.source} WHERE {where.sql}"
    parts = [seqs] if where.joins else [seqs[part] for part in in_parts(reader, seqs)]
    found = (reader.table(sql, within={**within, "spans": Among(part)}) for part in parts)
    return {seq for table in found for seq in table["seq"].to_pylist()}


def failures(reader: Reader, seqs: Sequence[int]) -> dict[str, Row]:
    """For each trace with an error, the `span_id`, `name` and `reason` of the failed span that started last."""
    rows = reader.rows(
        f"""SELECT trace_id, span_id, name, left(coalesce(nullif(status_message, ''), {_EXCEPTION}), 2000) AS reason
            FROM span_rows WHERE status = 'ERROR'
            QUALIFY row_number() OVER (PARTITION BY trace_id ORDER BY reason IS NULL, start_ns DESC, end_ns) = 1""",
        within={"spans": Among(seqs)},
    )
    return {row["trace_id"]: row for row in rows}


def trace_text(reader: Reader, seqs: Sequence[int], side: Literal["input", "output"], chars: int) -> str:
    """The start of a trace's input or output."""
    rows = reader.rows(f"SELECT {side} AS text FROM traces", within={"spans": Shortened(seqs, chars)})
    return "".join(row["text"] or "" for row in rows)


def seqs_of_spans(reader: Reader, span_ids: Sequence[str], among: Sequence[int] | None = None) -> list[int]:
    within: Within = {} if among is None else {"spans": Among(among)}
    wanted = pa.table({"id": pa.array(span_ids, pa.string())})
    sql = "SELECT seq FROM span_rows WHERE span_id IN (FROM wanted) ORDER BY seq"
    return list(reader.table(sql, within=within, given={"wanted": wanted})["seq"].to_pylist())


def count_spans(reader: Reader, where: Filter) -> int:
    return int(reader.rows(f"SELECT count(*) AS n FROM {where.source} WHERE {where.sql}")[0]["n"])
