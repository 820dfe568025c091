"""The rows of `spanjudge export`: spans with their results beside them, and all else that `import` needs."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from spanjudge.storage.annotations import IS_PICKED
from spanjudge.storage.filters import Filter
from spanjudge.storage.joined import joined_spans
from spanjudge.storage.reader import Reader
from spanjudge.storage.views.imported import HAS_RATE, OWN_METADATA, RATE
from spanjudge.storage.views.results import EXPORTED_AS_OF, TARGET_KEY, unit_key
from spanjudge.storage.within import Among

_LOG_RECORDS = """
    SELECT s.seq, to_json(list({'record_id': record_id, 'time_ns': time_ns, 'event_name': event_name,
                                'body': body::JSON, 'attributes': l.attributes::JSON} ORDER BY l.seq)) AS log_records
    FROM log_rows l JOIN span_rows s USING (trace_id, span_id) GROUP BY s.seq
"""

_FIELDS = ("name", "version", "scope", "position", "session_id", "status", "explanation", "annotator", "identifier")
# A label's chance at the time follows from this folder's backfills, which stay behind.
_METADATA = f"""if(chance_then IS NULL, ({OWN_METADATA})::JSON,
                   json_merge_patch(({OWN_METADATA})::JSON, json_object('sampled_at', chance_then)))"""
_ANNOTATIONS = f"""
    SELECT carrier AS seq, to_json(list({{{", ".join(f"'{name}': a.{name}" for name in (*_FIELDS, "monitor"))},
               'trace_id': c.trace_id, 'span_id': a.span_id, 'score': c.score, 'label': c.label,
               'metadata': {_METADATA}, 'as_of': c.as_of, 'sampled_at': c.rate,
               'digest': CASE WHEN target_seq IS NOT NULL THEN digest END}} ORDER BY a.seq)) AS annotations
    FROM annotation_rows a JOIN carried c USING (seq) GROUP BY carrier
"""


def exported_spans(reader: Reader, where: Filter) -> Iterator[pa.Table]:
    """`joined_spans`, with the JSON columns `log_records` and `annotations`. Each annotation is on one row."""
    carried = reader.table(_carried(where))
    for part in joined_spans(reader, where):
        seqs = part["seq"].combine_chunks()
        own = carried.filter(pc.is_in(carried["carrier"], seqs))
        rest = reader.table(
            f"""SELECT log_records, annotations FROM wanted LEFT JOIN ({_LOG_RECORDS}) USING (seq)
                LEFT JOIN ({_ANNOTATIONS}) USING (seq) ORDER BY place""",
            within={"spans": Among(seqs.to_pylist()), "annotations": Among(own["seq"].to_pylist())},
            given={"wanted": pa.table({"seq": seqs, "place": pa.arange(0, len(seqs))}), "carried": own},
        )
        yield pa.Table.from_arrays([*part.columns, *rest.columns], schema=pa.schema([*part.schema, *rest.schema]))


def _carried(where: Filter) -> str:
    """Each annotation of the matching spans, with the `seq` of the first of them that it is about.

    A label has the score that `results` gives it, since the evaluator's choices are not exported.
    A result of an older version has no weight, but filters read it, so it takes its chance along.
    Without a filter, those whose spans have expired or not yet come are dealt out over the rows.
    """
    carrier = "carrier" if where != Filter() else "coalesce(carrier, span_seq)"
    return f"""
    WITH matching AS MATERIALIZED (SELECT seq AS span_seq, trace_id, span_id FROM {where.source} WHERE {where.sql}),
    carriers AS (
        SELECT 'span/' || trace_id || span_id AS target, span_seq AS carrier FROM matching
        UNION ALL SELECT 'trace/' || trace_id, min(span_seq) FROM matching GROUP BY 1
        UNION ALL SELECT 'session/' || session_id, min(span_seq)
                  FROM matching JOIN session_of_trace USING (trace_id) GROUP BY 1),
    found AS (
        SELECT a.*, carrier,
               CASE WHEN carrier IS NULL THEN hash(seq) % nullif((SELECT count(*) FROM matching), 0)::UBIGINT END AS lot
        FROM (SELECT seq, name, scope, version, monitor, trace_id, span_id, session_id, score, label,
                     {EXPORTED_AS_OF} AS as_of, {TARGET_KEY} AS own_target, {unit_key("scope")} AS own_unit,
                     annotator = 'human' AND NOT {IS_PICKED} AS is_label FROM ranked_annotations) a
        LEFT JOIN carriers ON target = CASE scope WHEN 'session' THEN 'session/' || session_id
                                                  WHEN 'trace' THEN 'trace/' || a.trace_id
                                                  ELSE 'span/' || a.trace_id || span_id END)
    SELECT a.seq, {carrier} AS carrier, a.trace_id, a.as_of, coalesce(r.score, a.score) AS score,
           coalesce(r.label, a.label) AS label, chance_then,
           if(a.monitor IS NULL, NULL, coalesce(w.chance, imported_rate, c.chance * (v.name IS NULL)::INT)) AS rate
    FROM found a
    LEFT JOIN (SELECT span_seq, (row_number() OVER (ORDER BY span_seq) - 1)::UBIGINT AS lot FROM matching) USING (lot)
    LEFT JOIN (SELECT DISTINCT seq, score, label FROM chosen_results WHERE monitor IS NULL) r USING (seq)
    LEFT JOIN weights w ON a.name = w.name AND a.scope = w.scope AND a.version = w.version AND own_target = w.target
    LEFT JOIN (SELECT DISTINCT name, scope, version FROM weights) v
        ON a.name = v.name AND a.scope = v.scope AND a.version = v.version
    LEFT JOIN result_chances c ON a.name = c.name AND a.scope = c.scope AND own_unit = c.of_target
    LEFT JOIN (SELECT seq, {RATE} AS imported_rate FROM annotation_rows WHERE {HAS_RATE}) USING (seq)
    LEFT JOIN (SELECT of_name, of_target, max(chance_then) AS chance_then FROM label_chances GROUP BY ALL) l
        ON is_label AND a.name = of_name AND own_unit = l.of_target
    WHERE {carrier} IS NOT NULL"""
