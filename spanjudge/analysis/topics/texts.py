"""Reads the text that each trace is grouped by, a batch of traces at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from spanjudge.analysis.topics.summary import selected
from spanjudge.errors import UsageError, suggestion
from spanjudge.evaluators.pass_mark import PassMark
from spanjudge.evaluators.topic_model import CHARS_REDACTED, prepared
from spanjudge.evaluators.topics import TEXT_FIELDS
from spanjudge.storage.browse.annotations import stored_names
from spanjudge.storage.filters import Filter
from spanjudge.storage.history import read_history
from spanjudge.storage.lookup import members
from spanjudge.storage.reader import Reader
from spanjudge.storage.sampling import Window, sample_hash
from spanjudge.storage.within import Shortened

TRACES_AT_ONCE = 10_000


@dataclass(frozen=True, slots=True)
class Text:
    trace_id: str
    session_id: str | None
    seq: int  # of the trace's first span
    text: str  # redacted and prepared; empty if the trace has none


def read_texts(
    reader: Reader, of: str, where: Filter, window: Window, redact: Callable[[str], str] | None
) -> Iterator[list[Text]]:
    """In order of hash, so that any start of them is a random sample, and much the same one on a refit."""
    explanations = None if of in TEXT_FIELDS else _explanations(reader, of)
    traces = reader.table(
        f"""SELECT trace_id, min(session_id) AS session_id, min(seq) AS seq FROM span_rows
            WHERE trace_id IN ({selected(where, window)}) GROUP BY trace_id ORDER BY {sample_hash("trace_id")}"""
    )
    for start in range(0, traces.num_rows, TRACES_AT_ONCE):
        ids, sessions, seqs = (column.to_pylist() for column in traces.slice(start, TRACES_AT_ONCE).columns)
        texts = _field(reader, of, ids) if explanations is None else explanations
        yield [
            Text(id, session, seq, prepared(texts.get(id) or "", redact))
            for id, session, seq in zip(ids, sessions, seqs, strict=True)
        ]


def _field(reader: Reader, field: str, trace_ids: Sequence[str]) -> dict[str, str]:
    spans = Shortened(members(reader, "trace", trace_ids), CHARS_REDACTED)
    return as_dict(reader.table(f"SELECT trace_id, {field} FROM traces", within={"spans": spans}))


def _explanations(reader: Reader, name: str) -> dict[str, str]:
    """Each trace's first, leaving out those of results that a monitor's evaluator passed."""
    results = """FROM chosen_results WHERE name = $name AND current AND status = 'ok'
                  AND trace_id IS NOT NULL AND trim(explanation) <> ''"""
    verdicts = reader.rows(f"SELECT DISTINCT score, label {results}", {"name": name})
    if not verdicts:
        known = stored_names(reader)
        if name in known:
            raise UsageError(f"no current result of {name!r} on a trace or span has an explanation")
        hint = suggestion(name, [*TEXT_FIELDS, *known])
        raise UsageError(f"topics are of input, output or an evaluator's name, and {name!r:.80} is none of them{hint}")
    adoption = read_history(reader.folder.path).newest().get(name)
    mark = PassMark(**adoption.pass_mark) if adoption else PassMark("neutral")
    schema = pa.schema([("its_score", pa.float64()), ("its_label", pa.string())])
    wanted = [dict(zip(schema.names, row.values(), strict=True)) for row in verdicts if not mark.passes(**row)]
    sql = f"""SELECT trace_id, arg_min(left(explanation, {CHARS_REDACTED}), (target_seq, position, seq))
              FROM ({results}) SEMI JOIN wanted
              ON score IS NOT DISTINCT FROM its_score AND label IS NOT DISTINCT FROM its_label
              GROUP BY trace_id"""
    return as_dict(reader.table(sql, {"name": name}, given={"wanted": pa.Table.from_pylist(wanted, schema)}))


def as_dict(table: pa.Table) -> dict[str, str]:
    return dict(zip(*(column.to_pylist() for column in table.columns), strict=True))
