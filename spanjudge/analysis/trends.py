"""What the charts show beside the scores: when releases began, and traffic split by a column or an attribute."""

from dataclasses import dataclass

from spanjudge.analysis.grouping import MAX_VALUES, OTHERS, by_category, in_full, ranked_value
from spanjudge.storage.browse.usage import counted_usage
from spanjudge.storage.reader import Reader
from spanjudge.storage.sampling import Window
from spanjudge.storage.views import HAS_USAGE
from spanjudge.storage.views.spans import RELEASE, SANE_CLOCK, in_project, period_start_s

MAX_RELEASES = 200


@dataclass(frozen=True)
class Release:
    name: str
    began_s: int


@dataclass(frozen=True)
class Point:
    """One value in one period. A figure is None where there is nothing to measure."""

    at_s: int
    value: str | None
    traces: int | None
    median_ms: float | None
    tokens: float | None
    cost_usd: float | None
    unpriced: int  # calls


def releases(reader: Reader, project: str | None) -> list[Release]:
    """The newest, in order. A project's first spans are no change, so their release is left out."""
    rows = reader.rows(
        f"""WITH firsts AS MATERIALIZED (
                SELECT project, {RELEASE} AS name, min(first_ns) AS first_ns
                FROM (SELECT project, resource, min(start_ns) AS first_ns FROM span_rows
                      WHERE {SANE_CLOCK} AND {in_project(project)} GROUP BY ALL)
                GROUP BY ALL)
            SELECT name, first_ns // 1000000000 AS began_s FROM firsts
            QUALIFY name IS NOT NULL AND first_ns > min(first_ns) OVER (PARTITION BY project)
            ORDER BY began_s DESC, name LIMIT {MAX_RELEASES}"""
    )
    return [Release(**row) for row in reversed(rows)]


def split_traffic(reader: Reader, by: str, *, project: str | None, window: Window, width_s: int) -> list[Point]:
    """A trace has the value of its record. A call has its own, as its model is, or else that of its trace."""
    (name,) = in_full(reader, [by])
    of_span, counted = by_category(name, "span"), counted_usage(reader)
    spans = f"SELECT *, {of_span.values['grouped']} AS own FROM {of_span.filter.source}"
    if name.lower() == "release":
        spans = "SELECT *, release AS own FROM released_spans"
    period = period_start_s("start_ns", width_s)
    rows = reader.rows(
        f"""WITH sane AS NOT MATERIALIZED (FROM ({spans}) WHERE {SANE_CLOCK}),
            whole AS MATERIALIZED (
                SELECT trace_id AS of_trace, min(start_ns) AS began_ns, (max(end_ns) - min(start_ns)) / 1e6 AS ms,
                       max({ranked_value(name.lower(), "own", "trace")}).value::TEXT AS value
                FROM sane GROUP BY trace_id HAVING bool_or({in_project(project)})),
            calls AS (
                SELECT {period} AS at_s, coalesce(own::TEXT, value) AS value, count(*) AS n, sum(cost_usd) AS cost_usd,
                       coalesce(sum(prompt_tokens), 0) + coalesce(sum(completion_tokens), 0) AS tokens,
                       count(*) - count(cost_usd) AS unpriced
                FROM (SELECT own, start_ns, cost_usd, prompt_tokens, completion_tokens,
                             CASE WHEN own IS NULL THEN trace_id END AS of_trace
                      FROM sane WHERE {in_project(project)} AND {window.sql} AND {HAS_USAGE} AND {counted.sql})
                LEFT JOIN (SELECT of_trace, value FROM whole WHERE value IS NOT NULL) USING (of_trace) GROUP BY ALL),
            together AS MATERIALIZED (
                SELECT {period} AS at_s, value, ms, 1 AS n
                FROM (SELECT began_ns AS start_ns, value, ms FROM whole) WHERE {window.sql}
                UNION ALL BY NAME FROM calls),
            commonest AS (
                SELECT value FROM together WHERE value IS NOT NULL
                GROUP BY 1 ORDER BY sum(n) DESC, value LIMIT {MAX_VALUES})
            SELECT at_s, if(value IS NULL OR value IN (FROM commonest), value, '{OTHERS}') AS value,
                   nullif(count(ms), 0) AS traces, quantile_disc(ms, 0.5) AS median_ms, sum(tokens)::DOUBLE AS tokens,
                   sum(cost_usd) AS cost_usd, coalesce(sum(unpriced), 0) AS unpriced
            FROM together GROUP BY 1, 2 ORDER BY ALL""",
        given=counted.given,
    )
    return [Point(**row) for row in rows]
