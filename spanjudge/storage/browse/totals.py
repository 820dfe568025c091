"""Totals for the list of projects and a project's overview."""

from spanjudge.storage.browse.usage import counted_usage
from spanjudge.storage.filters import Filter
from spanjudge.storage.reader import Reader, Row
from spanjudge.storage.sampling import Window
from spanjudge.storage.tables import DataFile
from spanjudge.storage.views import HAS_USAGE
from spanjudge.storage.views.spans import SANE_CLOCK, in_project, period_start_s
from spanjudge.storage.within import InFiles

END_FILES = 2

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


def extent_s(reader: Reader, project: str | None, window: Window) -> tuple[int, int] | None:
    """When the first and the last of these spans started. The files at either end rule out most of the others."""

    def starts(files: InFiles) -> list[int]:
        sql = f"""SELECT unnest([min(start_ns), max(start_ns)]) FROM span_rows
                  WHERE {in_project(project)} AND {window.sql} AND {SANE_CLOCK}"""
        return list(reader.table(sql, within={"spans": files})[0].drop_null().to_pylist())

    def may_widen(file: DataFile) -> bool:
        first, last = file.bounds["start_ns"]
        return window.overlaps(first, last) and (not found or first < found[0] or last > found[1])

    found: list[int] = []
    files = list(filter(may_widen, reader.folder.tables["spans"].files()))
    ends = {file.path for file in files[:END_FILES] + files[-END_FILES:]}
    found = starts(InFiles(lambda file: file.path in ends))
    every = found + starts(InFiles(may_widen))
    return (min(every) // 10**9, max(every) // 10**9) if every else None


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
    counted = counted_usage(reader)
    return reader.rows(
        f"""SELECT {period_start_s("start_ns", width_s)} AS at_s, model, count(*) AS calls, sum(cost_usd) AS cost_usd,
                   count(*) - count(cost_usd) AS unpriced,
                   coalesce(sum(prompt_tokens), 0) + coalesce(sum(completion_tokens), 0) AS tokens
            FROM span_rows WHERE {where.sql} AND {SANE_CLOCK} AND {HAS_USAGE} AND {counted.sql} GROUP BY ALL""",
        given=counted.given,
    )
