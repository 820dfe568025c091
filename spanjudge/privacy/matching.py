"""Finds what a filter selects for erasure: in the spans, and by its ids in every store that outlives them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from spanjudge.errors import UsageError
from spanjudge.privacy.id_filters import IdFilter
from spanjudge.privacy.orders import ErasureOrder
from spanjudge.privacy.policy import EVERY_RULE, read_policy
from spanjudge.privacy.redaction import redactor
from spanjudge.privacy.stores import stores
from spanjudge.storage.filters import parse_filter
from spanjudge.storage.folder import Folder
from spanjudge.storage.pseudonyms import MARK, existing_id_key, pseudonym
from spanjudge.storage.reader import Reader

_IDS = pa.schema([(name, pa.string()) for name in ("trace_id", "span_id", "session_id")])
_JUDGED = pa.schema([*_IDS, ("verdict", pa.bool_()), ("knows_user", pa.bool_())])

# What goes: the traces that a row matches, the sessions that those were in, and what names only a span or a session.
_ORDER = """
    WITH traces_found AS (SELECT trace_id FROM judged WHERE verdict UNION SELECT trace_id FROM live)
    SELECT (SELECT list(trace_id) FROM traces_found WHERE trace_id IS NOT NULL) AS found,
           (SELECT count(*) FROM span_rows WHERE trace_id IN (FROM traces_found)) AS span_count,
           list(DISTINCT span_id) FILTER (verdict AND trace_id IS NULL AND span_id IS NOT NULL) AS span_ids,
           list(DISTINCT session_id) FILTER (
               session_id IS NOT NULL AND NOT knows_user
               AND (trace_id IN (FROM traces_found) OR verdict AND trace_id IS NULL AND span_id IS NULL)) AS session_ids
    FROM judged"""
# A row that does not know its user is settled by the spans, or by a row that does.
_UNDECIDED_TRACES = """
    SELECT count(DISTINCT trace_id) AS n FROM judged
    WHERE verdict IS NULL AND trace_id NOT IN (SELECT unnest(?::TEXT[])) AND (knows_user OR trace_id NOT IN (
        SELECT trace_id FROM span_rows UNION SELECT trace_id FROM judged WHERE knows_user))"""
_OPEN_SESSIONS = """
    SELECT session_id FROM judged WHERE verdict IS NULL AND trace_id IS NULL AND session_id IS NOT NULL
    EXCEPT SELECT session_id FROM span_rows EXCEPT SELECT session_id FROM judged WHERE trace_id IS NOT NULL"""
_MASKED_USERS = f"""
    SELECT DISTINCT trace_id, coalesce(session_id, '') AS session_id, user_id FROM span_rows
    WHERE contains(user_id, '{MARK}') AND NOT starts_with(user_id, '{MARK}id:')"""


@dataclass(frozen=True)
class Matching:
    order: ErasureOrder
    spans: int  # that are left of the order's traces, whether they match or not
    undecided: int  # traces and sessions of which too little is left to tell whether they match
    names_a_person: bool  # the filter asks for a user or a session


def matching(reader: Reader, where: str) -> Matching:
    """The caller has caught up with the writer."""
    if not where.strip():
        raise UsageError("the filter is empty; to erase every trace, write --where true")
    spans = parse_filter(where)
    if re.search(r"(?i)\binterval\s*'?[\d.]+'?\s*m\b", where):
        raise UsageError("the interval's unit m is ambiguous: write minutes or months")
    key = existing_id_key(reader.folder.path)
    by_ids = IdFilter(where, [key] if key else [])
    # The spans are read first: retention records their ids before it removes them, so none slips between the two.
    live = reader.table(f"SELECT DISTINCT trace_id FROM {spans.source} WHERE {spans.sql}")
    held = [*_held(reader.folder, by_ids), *([reader.table(_MASKED_USERS)] if "user_id" in by_ids.named else [])]
    given = {"live": live, "judged": _judged(reader.folder, by_ids, held)}
    (found,) = reader.rows(_ORDER, given=given)
    order = ErasureOrder(found["found"] or [], found["span_ids"] or [], found["session_ids"] or [])
    undecided = reader.rows(_UNDECIDED_TRACES, [order.traces], given=given)[0]["n"]
    if sessions := set(reader.table(_OPEN_SESSIONS, given=given)["session_id"].to_pylist()) - set(order.sessions):
        indexed = set(pc.unique(given["judged"].filter(pc.field("knows_user"))["session_id"]).to_pylist())
        undecided += sum(not key or pseudonym(session, key) not in indexed for session in sessions)
    return Matching(order, found["span_count"], undecided, by_ids.names_a_person)


def _held(folder: Folder, by_ids: IdFilter) -> Iterator[pa.Table]:
    for store in stores(folder):
        yield from store.ids(folder, by_ids.named) if store.ids else ()


def _judged(folder: Folder, by_ids: IdFilter, held: list[pa.Table]) -> pa.Table:
    mask = redactor(read_policy(folder).redaction or EVERY_RULE)
    parts = [_JUDGED.empty_table()]
    for rows in held:
        ids = [rows[name] if name in rows.column_names else pa.nulls(rows.num_rows, pa.string()) for name in _IDS.names]
        knows_user = pa.repeat("user_id" in rows.column_names, rows.num_rows)
        parts.append(pa.table([*ids, by_ids.verdicts(rows, mask), knows_user], schema=_JUDGED))
    return pa.concat_tables(parts)
