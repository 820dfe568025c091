"""What the demo's monitors found, read back with SQL."""

import asyncio
from collections.abc import Sequence

from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.state import State
from spanjudge.storage.reader import Row
from spanjudge.store import Store

POLL_S = 0.05


async def until_scored(store: Store, state: State, evaluators: Sequence[MonitorEvaluator]) -> None:
    """Wait until the live evaluators have judged every span that was acknowledged so far."""
    last_seq = store.folder.inbox.progress().last_seq
    for evaluator in evaluators:
        queue = state.queue(evaluator)
        while ((cursor := queue.cursor()) is not None and cursor < last_seq) or queue.size():
            await asyncio.sleep(POLL_S)


def totals(store: Store) -> Row:
    return store.rows(
        """SELECT count(*) AS spans, count(DISTINCT trace_id) AS traces, count(DISTINCT session_id) AS sessions,
                  (SELECT count(*) FROM annotations) AS annotations
           FROM spans"""
    )[0]


def scores_by_release(store: Store) -> list[Row]:
    """For each evaluator, its `name`, `scope`, number `scored`, and `means`: a list of `release` and `mean`."""
    return store.rows(
        """WITH releases AS (SELECT trace_id, session_id, release FROM traces),
           scores AS (
               SELECT name, scope, score, release FROM results JOIN releases USING (trace_id)
               WHERE scope <> 'session'
               UNION ALL
               SELECT name, scope, score, release
               FROM results JOIN (SELECT DISTINCT session_id, release FROM releases) USING (session_id)
               WHERE scope = 'session')
           SELECT name, scope, sum(n)::BIGINT AS scored,
                  list({'release': release, 'mean': mean} ORDER BY release) AS means
           FROM (SELECT name, scope, release, count(*) AS n, avg(score) AS mean FROM scores
                 WHERE score IS NOT NULL AND release IS NOT NULL GROUP BY ALL)
           GROUP BY name, scope ORDER BY list_position(['span', 'document', 'trace', 'session'], scope), name"""
    )


def flagged(store: Store) -> list[Row]:
    """The two least grounded answers that differ, the newest bad tool call and the newest loop."""
    return store.rows(
        """WITH worst AS (
               SELECT DISTINCT ON (a.name, a.score) a.name, score, explanation, trace_id, input, output, start_time
               FROM results a JOIN traces USING (trace_id)
               WHERE a.name IN ('grounded', 'valid_tool_call', 'no_loops') AND label IN ('ungrounded', 'false')
               ORDER BY start_time DESC)
           FROM worst QUALIFY row_number() OVER (PARTITION BY name ORDER BY score) <= 2 ORDER BY name, score"""
    )
