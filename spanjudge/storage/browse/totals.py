"""Totals for the list of projects and a project's overview."""

from spanjudge.storage.browse.lists import COUNTED_SPANS, has_repeated_usage
from spanjudge.storage.filters import Filter
from spanjudge.storage.reader import Reader, Row
from spanjudge.storage.views import HAS_USAGE
from spanjudge.storage.views.spans import SANE_CLOCK, in_project, period_start_s

PROJECTS = """SELECT project AS name, count(*) AS spans, count(*) FILTER (kind = 'LLM') AS model_calls,
                     count(*) FILTER (status = 'ERROR') AS errors, max(received_at) AS last_seen
              FROM span_rows GROUP BY project ORDER BY last_seen DESC, name"""


def projects(reader: Reader) -> list[Row]:
    """Most recently active first."""
    return reader.rows(PROJECTS)


def activity(reader: Reader, buckets: int) -> dict[str, list[int]]:
    """Each project's spans in equal parts of the time from its first span to its last."""
    rows = reader.rows(
        f"""WITH extent AS (SELECT project, min(start_ns) AS first_ns, max(start_ns) - min(start_ns) + 1 AS length_ns
                            FROM span_rows WHERE {SANE_CLOCK} GROUP BY project)
            SELECT project, least(floor((start_ns - first_ns) / length_ns * $n), $n - 1)::INT AS bucket,
                   count(*) AS spans
            FROM span_rows JOIN extent USING (project) WHERE {SANE_CLOCK} GROUP BY ALL""",
        {"n": buckets},
    )
    counts: dict[str, list[int]] = {}
    for row in rows:
        counts.setdefault(row["project"], [0] * buckets)[row["bucket"]] = row["spans"]
    return counts


def extent_s(reader: Reader, where: Filter) -> tuple[int, int] | None:
    """When the first and the last matching span started."""
    (row,) = reader.rows(
        f"SELECT min(start_ns) AS first, max(start_ns) AS last FROM {where.source} WHERE {where.sql} AND {SANE_CLOCK}"
    )
    return None if row["first"] is None else (row["first"] // 10**9, row["last"] // 10**9)


def traffic(reader: Reader, project: str | None, window_sql: str, width_s: int) -> dict[int | None, Row]:
    """Traces, those with an error, and their latency, by the start of their period. The totals are under None.

    As in a list of traces, each counts whole, and at its start.
    """
    rows = reader.rows(
        f"""SELECT {period_start_s("start_ns", width_s)} AS at_s, count(*) AS traces,
                   count(*) FILTER (failed) AS errors, quantile_disc(ms, [0.5, 0.95]) AS latency_ms
            FROM (SELECT min(start_ns) AS start_ns, (max(end_ns) - min(start_ns)) / 1e6 AS ms,
                         bool_or(status = 'ERROR') AS failed
                  FROM span_rows WHERE {SANE_CLOCK} GROUP BY trace_id HAVING bool_or({in_project(project)}))
            WHERE {window_sql} GROUP BY ROLLUP (at_s)"""
    )
    return {row["at_s"]: row for row in rows}


def usage(reader: Reader, where: Filter, width_s: int) -> list[Row]:
    """Calls, tokens and cost for each period and model. `where` may not read annotations."""
    counted = f"(FROM {COUNTED_SPANS} WHERE counts)" if has_repeated_usage(reader) else "span_rows"
    return reader.rows(
        f"""SELECT {period_start_s("start_ns", width_s)} AS at_s, model, count(*) AS calls, sum(cost_usd) AS cost_usd,
                   count(*) - count(cost_usd) AS unpriced,
                   coalesce(sum(prompt_tokens), 0) + coalesce(sum(completion_tokens), 0) AS tokens
            FROM {counted} WHERE {where.sql} AND {SANE_CLOCK} AND {HAS_USAGE} GROUP BY ALL"""
    )
