"""How far a rule's targets lag behind the rest, so that those which are done can stand for those that wait.

Late feedback lowers the weight of the targets that were judged anyway, and queues the rest. Until those are judged,
as under a spent budget, the very targets that the rule singles out would be all but missing from every mean.
A later step of a cascade lags in the same way when an earlier step has judged more, by a rule or in a backfill.
"""

import re

import pyarrow as pa

from spanjudge.storage.sampling import weight
from spanjudge.storage.sqlite import Database

# The view of one evaluator's targets that lag, by the number of its folder and its coverage id.
LAGS_VIEW = re.compile(r"lags_(\d+)_([0-9a-f]{16})")

BEFORE = "/before"  # after a coverage id, the lane of the probabilities that targets had before they were last raised
BACKFILL = "backfill"  # in place of a rule, for the targets whose chances an earlier step's backfill has raised
NEGLIGIBLE = 0.98  # a live monitor always has a few targets under way
HOUR_SEQ = 3_600 * 10**6


def has_rules(scheduler: Database, coverage_id: str) -> bool:
    sql = "SELECT 1 FROM probabilities WHERE lane = ? AND rule IS NOT NULL LIMIT 1"
    return scheduler.has_table("probabilities") and bool(scheduler.rows(sql, (coverage_id,)))


def read_rules(scheduler: Database, coverage_id: str) -> pa.Table:
    """Each `target` whose `probability` a `rule` set, with the one that it had before: `sure`.

    Where that was not stored, it is the rate of the range in which the target began.
    """
    rows = scheduler.has_table("probabilities") and scheduler.rows(
        """SELECT own.target, own.first_seq, own.probability, own.rule, coalesce(before.probability, (
                      SELECT rate FROM coverage WHERE lane = ?1 AND high >= own.first_seq ORDER BY high LIMIT 1), 0.0)
           FROM probabilities own LEFT JOIN probabilities before ON before.lane = ?2 AND before.target = own.target
           WHERE own.lane = ?1 AND own.rule >= ''""",  # with IS NOT NULL, SQLite would read the whole lane
        (coverage_id, coverage_id + BEFORE),
    )
    names = ("target", "first_seq", "probability", "rule", "sure")
    return pa.table({name: [row[n] for row in rows or ()] for n, name in enumerate(names)})


def read_before(scheduler: Database, coverage_id: str) -> pa.Table:
    """Each `target` that has a stored probability, with the one that it had before, or else with that: `sure`."""
    sql = "SELECT target, min(probability) FROM probabilities WHERE lane IN (?, ?) GROUP BY target"
    rows = scheduler.rows(sql, (coverage_id, coverage_id + BEFORE)) if scheduler.has_table("probabilities") else []
    return pa.table({"target": [row[0] for row in rows], "sure": pa.array([row[1] for row in rows], pa.float64())})


def paces(targets: str) -> str:
    """SQL with the `pace` of each `target` and `group` that lags: its chance of being done, as a share of its `rate`.

    `targets` also have `sample_hash`, `waits` and their `hour` of arrival, and `rules` are those of `read_rules`.
    With a hash under `sure`, a target is done as soon as any other. `share` is the pace of its rule in the whole group.
    """
    w, rule = weight("rate"), 'PARTITION BY "group", rule'
    others = "sum(done_w) FILTER (rule IS NULL) OVER {0} / sum(all_w) FILTER (rule IS NULL) OVER {0}"
    return f"""
    WITH own AS MATERIALIZED (
        SELECT target, "group", hour, rate, sample_hash, rule, least(coalesce(sure, 0), rate) AS sure,
               sample_hash < rate AS is_taken, is_taken AND NOT waits AS is_done
        FROM ({targets}) LEFT JOIN (SELECT target, rule, sure FROM rules) USING (target) WHERE rate > 0),
    counted AS (
        SELECT "group", rule, hour, sum({w}) AS all_w, sum(is_done::INT * {w}) AS done_w,
               avg(is_done::INT) FILTER (sample_hash >= sure) AS added_done
        FROM own WHERE is_taken GROUP BY "group", rule, hour),
    -- Where all traffic waits alike, none of it lags.
    compared AS (
        SELECT *, greatest(coalesce(max(1) FILTER (rule = '{BACKFILL}') OVER (PARTITION BY "group", hour),
                                    {others.format('(PARTITION BY "group", hour)')},
                                    {others.format('(PARTITION BY "group")')}, 1), done_w / all_w) AS usual,
               CASE WHEN usual > 0 THEN CASE WHEN added_done >= usual THEN 1 ELSE added_done / usual END END AS seen
        FROM counted QUALIFY rule IS NOT NULL),
    -- `late` is how many are done of the targets that only the rule added. An hour with none is like the last.
    hours AS (
        SELECT "group" AS of_group, rule AS of_rule, hour AS of_hour, all_w * usual AS due_w, done_w,
               coalesce(last_value(seen IGNORE NULLS) OVER ({rule} ORDER BY hour), 1) AS late,
               usual > 0 AND least(late, done_w / due_w) < {NEGLIGIBLE} AS is_behind
        FROM compared),
    -- If nothing of the hours that are behind is done, the other hours stand for them.
    standing AS (
        SELECT *, sum(done_w) OVER whole / sum(due_w) OVER whole AS share FROM hours
        WINDOW whole AS (PARTITION BY of_group, of_rule)
        QUALIFY share > 0 AND bool_or(is_behind) OVER whole
                AND (is_behind OR NOT bool_or(is_behind AND done_w > 0) OVER whole)),
    chances AS (
        SELECT *, nullif(sure + late * (rate - sure), 0) AS chance
        FROM own JOIN (SELECT *, sum(due_w) OVER (PARTITION BY of_group, of_rule) AS all_due_w FROM standing)
        ON rule = of_rule AND hour = of_hour AND "group" IS NOT DISTINCT FROM of_group)
    SELECT DISTINCT target, "group", sure, share,
           least(chance / rate * sum(is_done::INT * {weight("chance")}) OVER ({rule}) / all_due_w, 1) AS pace
    FROM chances QUALIFY chance > 0"""
