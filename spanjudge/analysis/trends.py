"""What the charts show beside the scores: when releases began, and traffic split by a column or an attribute."""

from dataclasses import dataclass

from spanjudge.analysis.grouping import by_category, commonest, in_full
from spanjudge.storage.browse.lists import COUNTED_SPANS, has_repeated_usage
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
        f"""SELECT {RELEASE} AS name, min(first_ns) // 1000000000 AS began_s
            FROM (SELECT project, resource, min(start_ns) AS first_ns FROM span_rows
                  WHERE {SANE_CLOCK} AND {in_project(project)} GROUP BY ALL)
            GROUP BY project, name
            QUALIFY name IS NOT NULL AND min(first_ns) > min(min(first_ns)) OVER (PARTITION BY project)
            ORDER BY began_s DESC, name LIMIT {MAX_RELEASES}"""
    )
    return [Release(**row) for row in reversed(rows)]


def split_traffic(reader: Reader, by: str, *, project: str | None, window: Window, width_s: int) -> list[Point]:
    """A trace has the value of its record. A call has its own, as its model is, or else that of its trace."""
    (name,) = in_full(reader, [by])
    of_trace, of_span = by_category(name, "trace"), by_category(name, "span")
    counts = f"seq IN (SELECT seq FROM {COUNTED_SPANS} WHERE counts)" if has_repeated_usage(reader) else "true"
    period = period_start_s("start_ns", width_s)
    rows = reader.rows(
        f"""WITH whole AS MATERIALIZED (
                SELECT trace_id, start_ns, ms, {of_trace.sql} AS value
                FROM (SELECT trace_id, min(start_ns) AS start_ns, (max(end_ns) - min(start_ns)) / 1e6 AS ms,
                             max({of_trace.values["grouped"]}) AS grouped
                      FROM {of_trace.filter.source} WHERE {SANE_CLOCK}
                      GROUP BY trace_id HAVING bool_or({in_project(project)}))),
            calls AS (
                SELECT trace_id, start_ns, ({of_span.values["grouped"]})::TEXT AS own, cost_usd,
                       coalesce(prompt_tokens, 0)::HUGEINT + coalesce(completion_tokens, 0) AS tokens
                FROM {of_span.filter.source}
                WHERE {SANE_CLOCK} AND {in_project(project)} AND {window.sql} AND {HAS_USAGE} AND {counts}),
            together AS (
                SELECT start_ns, value, ms FROM whole WHERE {window.sql}
                UNION ALL BY NAME
                SELECT calls.start_ns, coalesce(own, value) AS value, cost_usd, tokens
                FROM calls JOIN whole USING (trace_id))
            SELECT {period} AS at_s, value, nullif(count(ms), 0) AS traces, quantile_disc(ms, 0.5) AS median_ms,
                   sum(tokens)::DOUBLE AS tokens, sum(cost_usd) AS cost_usd,
                   count(tokens) - count(cost_usd) AS unpriced
            FROM (SELECT * REPLACE ({commonest("value")} AS value) FROM together) GROUP BY ALL ORDER BY ALL"""
    )
    return [Point(**row) for row in rows]
