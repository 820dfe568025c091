"""The views of annotations and results. This is the one place that decides which row counts.

They are defined on `annotation_rows`, on the monitors' history (`known_versions`, `known_choices`) and on `weights`.
"""

from collections.abc import Iterable, Sequence

from spanjudge.storage.history import History
from spanjudge.storage.views.imported import OWN_METADATA
from spanjudge.storage.views.quoting import literal

RESULT_FIELDS = ("score", "label", "explanation", "status", "annotator", "version", "current")

ANNOTATION_COLUMNS = f"""name, version, scope, trace_id, span_id, position, session_id, status, score, label,
                        explanation, annotator, monitor, ({OWN_METADATA})::JSON AS metadata,
                        received_at AS created_at, identifier"""

_TARGET = "scope, trace_id, span_id, position, CASE WHEN scope = 'session' THEN session_id END"
_OF_ANNOTATOR = f"{_TARGET}, name, version, annotator, identifier"
TARGET_KEY = "if(scope = 'session', session_id, concat_ws('/', trace_id, span_id, position))"

# Of a target's rows under one name, the one with the lowest `rank` counts. Older versions follow, newest first.
_PERSON, _CURRENT, _OUTSIDE, _OLDER, _UNKNOWN, _NOTE = 0, 1, 2, 3, 2**30, 2**30 + 1

# Results that may be averaged have the same: all that are current, or those of one older version.
GENERATION = f"greatest(rank, {_OUTSIDE})"

# By their inputs, even if a slow judge stored an older one later, and an imported one by when it was made.
_AS_OF = "coalesce(as_of, seq)"
_NEWEST_FIRST = f"monitor IS NULL, {_AS_OF} DESC, seq DESC"

# The `as_of` that an imported copy of a ranked row needs to take the same place. Below 0, its version is outdated.
EXPORTED_AS_OF = f"if(current OR as_of < 0, {_AS_OF}, -rank)"

_TRUTH_VALUES = {"true": 1.0, "false": 0.0}  # the labels of an evaluator that returns a bool


def _latest(rows: str, key: str) -> str:
    """SQL with one of `rows` for each `key`."""
    return f"""FROM ({_without_repeated_errors(rows, key)})
               QUALIFY row_number() OVER (PARTITION BY {key} ORDER BY {_NEWEST_FIRST}) = 1"""


def _without_repeated_errors(rows: str, key: str) -> str:
    """An error replaces a result on older inputs, but not one on the same inputs."""
    settled, inputs = f"FROM ({rows}) WHERE status <> 'error'", f"hash({key}, digest) AS inputs"
    return f"""{settled}
               UNION ALL
               SELECT * EXCLUDE (inputs) FROM (SELECT *, {inputs} FROM ({rows}) WHERE status = 'error')
               ANTI JOIN (SELECT {inputs} {settled}) USING (inputs)"""


def of_version(name: str, scope: str, version: str, *, key: str) -> str:
    """One version's part of `current_annotations`. With a short `key` for a target, it costs a quarter as much."""
    return of_versions([(name, scope, version)], key=key)


def of_versions(versions: Iterable[tuple[str, str, str]], *, key: str) -> str:
    """The same for several names, scopes and versions, which `key` must tell apart."""
    wanted = " OR ".join(
        f"name = {literal(name)} AND scope = '{scope}' AND version = {literal(version)}"
        for name, scope, version in versions
    )
    return _latest(f"FROM annotation_rows WHERE ({wanted}) AND annotator <> 'human'", key)


def of_people(name: str, scope: str) -> str:
    """The verdicts of people that are in `results`, found without a look at the evaluator's."""
    return f"""FROM ranked_annotations WHERE annotator = 'human' AND rank = {_PERSON} AND status = 'ok'
               AND scope = '{scope}' AND name = {literal(name)}
               QUALIFY row_number() OVER (PARTITION BY {_TARGET} ORDER BY {_NEWEST_FIRST}) = 1"""


def unit_key(scope: str) -> str:
    """SQL for the key under which a target has its chance, given SQL for the scope. A span's documents share one."""
    return f"if({scope} = 'session', session_id, concat_ws('/', trace_id, span_id))"


def known_versions(history: History) -> str:
    """A trial has no rank."""
    ranks: dict[tuple[str, str, str], int | None] = dict.fromkeys(history.unadopted_trials())
    ranks |= {each.key: _OLDER + len(history.adoptions) - age for age, each in enumerate(history.adoptions)}
    ranks |= {each.key: _CURRENT for each in history.current()}
    columns = {"name": "TEXT", "scope": "TEXT", "version": "TEXT", "known_rank": "INT"}
    return _values(columns, ((*key, rank) for key, rank in ranks.items()))


def known_choices(history: History) -> str:
    """The labels of each current version. `exact` says that it gives no others, so that a score implies its label."""
    rows = (
        (name, label, score, bool(newest.choices))
        for name, newest in history.newest().items()
        for label, score in (newest.choices or _TRUTH_VALUES).items()
    )
    return _values({"name": "TEXT", "choice": "TEXT", "worth": "DOUBLE", "exact": "BOOLEAN"}, rows)


def _values(columns: dict[str, str], rows: Iterable[Sequence[object]]) -> str:
    def sql(value: object) -> str:
        return literal(value) if isinstance(value, str) else "NULL" if value is None else f"'{value}'"

    listed = ", ".join(f"({', '.join(map(sql, row))})" for row in rows)
    typed = ", ".join(f"{name}::{kind} AS {name}" for name, kind in columns.items())
    source = f"(VALUES {listed})" if listed else f"(SELECT {', '.join(['NULL'] * len(columns))} WHERE false)"
    return f"SELECT {typed} FROM {source} AS listed({', '.join(columns)})"


# A result from outside may name a span without its trace, even before the span arrives.
_PLACED = """
    FROM annotation_rows WHERE trace_id IS NOT NULL OR span_id IS NULL
    UNION ALL
    SELECT a.* REPLACE (s.trace_id AS trace_id)
    FROM annotation_rows a LEFT JOIN span_rows s USING (span_id) WHERE a.trace_id IS NULL AND a.span_id IS NOT NULL
"""


def _ranked(rows: str) -> str:
    """The rows but those of trials. Under a name with no history, no version is known to be outdated."""
    return f"""
    SELECT a.*, CASE WHEN status = 'ok' AND monitor IS NULL AND score IS NULL AND label IS NULL THEN {_NOTE}
                     WHEN annotator = 'human' THEN {_PERSON} WHEN known_rank IS NOT NULL THEN known_rank
                     WHEN a.version IS NOT NULL AND (monitored.name IS NOT NULL OR as_of < 0) THEN {_UNKNOWN}
                     ELSE {_OUTSIDE} END AS rank,
           rank NOT BETWEEN {_OLDER} AND {_UNKNOWN} AS current
    FROM ({rows}) a
    LEFT JOIN known_versions k ON (a.name = k.name AND a.scope = k.scope AND a.version = k.version)
    LEFT JOIN (SELECT DISTINCT name FROM known_versions WHERE known_rank IS NOT NULL) monitored
        ON a.name = monitored.name
    WHERE k.name IS NULL OR known_rank IS NOT NULL
"""


# A monitor's own rows, which are nearly all, skip the sort in `current_annotations`: `_CHOSEN` puts them in its order.
_CANDIDATES = f"""{_without_repeated_errors("FROM annotation_rows WHERE monitor IS NOT NULL", _OF_ANNOTATOR)}
                  UNION ALL {_latest("FROM placed_annotations WHERE monitor IS NULL", _OF_ANNOTATOR)}"""

# `results` without the weights, which take a pass over the spans. A row from a person or from outside that has one of
# the evaluator's labels, in any letter case, gets that label's score; one that has only a score gets its label.
_CHOSEN = f"""
    SELECT r.* REPLACE (coalesce(r.score, by_label.worth) AS score,
                        coalesce(by_label.choice, r.label, by_score.choice) AS label),
           by_label.choice IS NOT NULL AS is_choice
    FROM (FROM ({_ranked(_CANDIDATES)})
          QUALIFY row_number() OVER (PARTITION BY {_TARGET}, name ORDER BY rank, {_NEWEST_FIRST}) = 1) r
    LEFT JOIN (SELECT name, lower(choice) AS folded, min(choice) AS choice, min(worth) AS worth
               FROM known_choices GROUP BY 1, 2 HAVING count(*) = 1) by_label
        ON r.name = by_label.name AND CASE WHEN r.monitor IS NULL THEN lower(trim(r.label)) END = folded
    LEFT JOIN (SELECT name, worth, min(choice) AS choice
               FROM known_choices WHERE exact GROUP BY 1, 2 HAVING count(*) = 1) by_score
        ON r.name = by_score.name AND CASE WHEN r.monitor IS NULL THEN r.score END = by_score.worth
"""

# Only a verdict has a weight, or sum(weight) would count a failure as a score of 0. A person's takes the place of the
# evaluator's in the sample, and is listed under the sample's monitor. Of a name with no history here, a monitor's
# imported results rank as from outside, and those of one version have weights.
_WEIGHTED = f"""
    SELECT r.* REPLACE (coalesce(r.monitor, sampled_by) AS monitor),
           CASE WHEN rank <> {_OUTSIDE} OR version = of_version THEN sampled_weight END AS weight
    FROM chosen_results r
    LEFT JOIN (SELECT name AS of_name, scope AS of_scope, version AS of_version, target, sampled_by,
                      weight AS sampled_weight FROM weights)
    ON name = of_name AND scope = of_scope AND target = CASE
        WHEN status = 'ok' AND (rank = {_CURRENT} OR rank = {_PERSON} AND (score IS NOT NULL OR is_choice)
                                OR rank = {_OUTSIDE} AND r.monitor IS NOT NULL)
        THEN {TARGET_KEY} END
"""

_RESULT = ", ".join(f"a.{field}" for field in ("name", *RESULT_FIELDS, "rank", "seq"))


def _document_results(chosen: str) -> str:
    return f"""FROM {chosen} WHERE scope = 'document' AND position IS NOT NULL
               QUALIFY {GENERATION} = min({GENERATION}) OVER (PARTITION BY trace_id, span_id, name)"""


def _span_results(chosen: str) -> str:
    """One result per span and name. A trace's or session's applies to each of its spans; documents' are averaged."""
    return f"""
    FROM (
        SELECT trace_id, span_id, {_RESULT} FROM {chosen} a WHERE scope = 'span'
        UNION ALL
        SELECT trace_id, span_id, name, avg(score), CASE WHEN min(label) = max(label) THEN min(label) END, NULL,
               coalesce(any_value(status) FILTER (status = 'ok'), min(status)), arg_max(annotator, rank),
               max(version), bool_and(current), min(rank), max(seq)
        FROM ({_document_results(chosen)}) GROUP BY trace_id, span_id, name
        UNION ALL
        SELECT trace_id, s.span_id, {_RESULT}
        FROM {chosen} a JOIN span_rows s USING (trace_id) WHERE scope = 'trace'
        UNION ALL
        SELECT t.trace_id, s.span_id, {_RESULT}
        FROM {chosen} a JOIN session_of_judged t USING (session_id)
        JOIN span_rows s ON s.trace_id = t.trace_id WHERE scope = 'session')
    QUALIFY row_number() OVER (PARTITION BY trace_id, span_id, name ORDER BY rank, seq DESC) = 1
"""


# Ranking measures need every document's score, so a retrieval with one that is not scored has none.
_RETRIEVALS = """
    WITH judged AS (
        SELECT *, score >= 0.5 AS relevant, greatest(score, 0) AS gain,
               row_number() OVER (PARTITION BY trace_id, span_id, name ORDER BY score DESC) AS ideal_rank
        FROM document_results),
    totals AS (
        SELECT trace_id, span_id, name, max(version) AS version, arg_max(annotator, rank) AS annotator,
               bool_and(current) AS current, count(score) AS scored,
               avg(relevant::INT) AS precision, max(relevant::INT)::DOUBLE AS hit_rate,
               coalesce(1 / (min(position) FILTER (relevant) + 1), 0) AS mrr,
               coalesce(sum(gain / log2(position + 2)) / nullif(sum(gain / log2(ideal_rank + 1)), 0), 0) AS ndcg
        FROM judged GROUP BY trace_id, span_id, name)
    SELECT trace_id, span_id, t.name, version, annotator, json_array_length(s.documents)::BIGINT AS documents, scored,
           CASE WHEN scored >= json_array_length(s.documents) THEN COLUMNS('^(precision|hit_rate|mrr|ndcg)$') END
               AS "\\1", current
    FROM totals t JOIN span_rows s USING (trace_id, span_id)
"""


# Each row but those of trials, for each trace that it is about.
_ARRIVALS = f"""
    SELECT name, seq, received_at, imported, coalesce(t.trace_id, a.trace_id) AS trace_id
    FROM ({_ranked("FROM placed_annotations")}) a
    LEFT JOIN session_of_judged t ON t.session_id = CASE WHEN scope = 'session' THEN a.session_id END
"""


def is_named(names: Iterable[str]) -> str:
    """SQL for whether a row has one of these names, of which there is at least one."""
    return f"name IN ({', '.join(map(literal, sorted(names)))})"


def joined_result(name: str, prefix: str) -> str:
    """SQL that joins a name's result onto `spans`, as the columns `<prefix>_score`, `<prefix>_label` and so on."""
    columns = ", ".join(f"{field} AS {prefix}_{field}" for field in RESULT_FIELDS)
    # `span_results` would have the name's rows chosen anew for each scope, which takes long to plan.
    return f""" LEFT JOIN (WITH named AS MATERIALIZED (FROM chosen_results WHERE name = {literal(name)})
                           SELECT trace_id, span_id, {columns} FROM ({_span_results("named")}))
                USING (trace_id, span_id)"""


DEFINITIONS = {
    "placed_annotations": _PLACED,
    "current_annotations": _latest("FROM placed_annotations", _OF_ANNOTATOR),
    "annotations": f"SELECT {ANNOTATION_COLUMNS} FROM current_annotations",
    "ranked_annotations": _ranked("FROM current_annotations"),
    "chosen_results": _CHOSEN,
    "weighted_results": _WEIGHTED,
    "results": f"SELECT {ANNOTATION_COLUMNS}, current, weight FROM weighted_results",
    "document_results": _document_results("chosen_results"),
    "span_results": _span_results("chosen_results"),
    "result_arrivals": _ARRIVALS,
    "retrievals": _RETRIEVALS,
}

# For a query that sees none of the columns which the weights fill. With many monitors they take long even to plan.
FROM_WEIGHTS = frozenset({"weight", "monitor"})
WITHOUT_WEIGHTS = {"results": f"SELECT {ANNOTATION_COLUMNS}, current, NULL::DOUBLE AS weight FROM chosen_results"}
