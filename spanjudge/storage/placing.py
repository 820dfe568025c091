"""Ties a monitor's imported results to this folder's spans, as its own results are, by `target_seq`."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from spanjudge.storage.annotations import Annotation
from spanjudge.storage.lookup import members
from spanjudge.storage.reader import Reader
from spanjudge.storage.views.imported import RATE
from spanjudge.storage.within import Among

_FIRST_SPANS = """
    SELECT trace_id, span_id, NULL AS session_id, seq FROM span_rows
    UNION ALL SELECT trace_id, NULL, NULL, min(seq) FROM span_rows GROUP BY trace_id
    UNION ALL SELECT NULL, NULL, t.session_id, min(seq) FROM span_rows JOIN session_of_trace t USING (trace_id)
              WHERE t.session_id IS NOT NULL GROUP BY t.session_id
"""
_SAME = f"(target_seq, position, name, scope, version, status, digest, as_of, {RATE})"


def place(reader: Reader, annotations: Sequence[Annotation]) -> None:
    """Sets the `target_seq` of those whose targets are stored."""
    if not annotations:
        return
    seqs = members(reader, "trace", {each.trace_id for each in annotations if each.trace_id})
    seqs += members(reader, "session", {each.session_id for each in annotations if each.scope == "session"})
    found = reader.rows(_FIRST_SPANS, within={"spans": Among(sorted(set(seqs)))})
    firsts = {(row["trace_id"], row["span_id"], row["session_id"]): row["seq"] for row in found}
    for each in annotations:
        each.target_seq = firsts.get((each.trace_id, each.span_id, None if each.trace_id else each.session_id))


def without_stored(reader: Reader, rows: pa.Table) -> pa.Table:
    """The rows, less the placed ones that were imported before."""
    if not (seqs := pc.unique(rows["target_seq"]).drop_null().to_pylist()):
        return rows
    fresh = reader.table(
        f"""SELECT place FROM (SELECT place, hash({_SAME}) AS same FROM (SELECT *, true AS imported FROM offered))
            ANTI JOIN (SELECT hash({_SAME}) AS same FROM annotation_rows WHERE imported AND target_seq IS NOT NULL)
            USING (same) ORDER BY place""",
        within={"annotations": Among(seqs, "target_seq")},
        given={"offered": rows.append_column("place", pa.arange(0, rows.num_rows))},
    )
    return rows.take(fresh["place"])
