"""Finds the stored rows that new annotations are about."""

from collections.abc import Collection

from spanjudge.scheduler.triggers import annotated_spans
from spanjudge.storage import lookup
from spanjudge.storage.browse.annotations import concerning
from spanjudge.storage.reader import Among, Between, Reader, Within


def around_results(reader: Reader, rows: Between, names: Collection[str], *, sessions: bool) -> Within | None:
    """All stored rows of the traces, or the sessions, that have an annotation of these names among these rows."""
    seqs = annotated_spans(reader, rows, names)
    if seqs and sessions:
        ids = reader.table("SELECT DISTINCT session_id FROM span_rows", within={"spans": Among(seqs)})[0]
        seqs = lookup.members(reader, "session", ids.drop_null().to_pylist())
    return concerning(reader, seqs) if seqs else None
