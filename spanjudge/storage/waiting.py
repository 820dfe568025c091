"""Finds the targets of an evaluator that lag, over the whole store. `lags.py` says what follows from that."""

from collections.abc import Callable, Sequence

import pyarrow as pa

from spanjudge.storage.annotations import IDS, Scope
from spanjudge.storage.folder import Folder
from spanjudge.storage.history import Adoption
from spanjudge.storage.lags import BACKFILL, HOUR_SEQ, NEGLIGIBLE, paces, read_before, read_rules
from spanjudge.storage.samples import Samples
from spanjudge.storage.sampling import (
    sample_hash,
    target_column,
)
from spanjudge.storage.views import literal
from spanjudge.storage.within import Between

Ask = Callable[..., pa.Table]  # `Reader.table`

_NO_LAGS = pa.schema({"target": pa.string(), "sure": pa.float64(), "pace": pa.float64()}).empty_table()
_STANDING_IN_SEQ = 24 * HOUR_SEQ  # how long before a target that waits those arrived which may stand for it

# What is done of the targets that a backfill added may be no fair part of them, as when some were picked by hand.
# Those under the first hash that waits are fair. The others are early, and count once the rest has caught up.
_CUT = f"""
    SELECT target, "group", hour, rate, sample_hash, rule, greatest(sure, if(session_hash IS NULL, cut, 0)) AS sure,
           waits OR coalesce(is_past, false) AS waits, is_past AND NOT waits AS is_early
    FROM (SELECT *, CASE WHEN rule = '{BACKFILL}' AND avg(waits::INT) OVER alike > {1 - NEGLIGIBLE}
                         THEN min(place) FILTER (waits AND place >= sure) OVER alike END AS cut,
                 place >= cut AND place >= sure AS is_past
          FROM (SELECT *, coalesce(session_hash, sample_hash) AS place FROM targets LEFT JOIN rules USING (target))
          WINDOW alike AS (PARTITION BY rule, hour))"""


def lagging(ask: Ask, folders: Sequence[Folder], number: int, coverage_id: str) -> pa.Table:
    """The `pace` and `sure` of each of an evaluator's targets that lags. A result with a pace of 0 does not count."""
    samples = Samples(folders, number, with_lags=False)
    own = samples.adoption(coverage_id)
    if own is None or not samples.may_lag(own):
        return _NO_LAGS
    rules, earlier = read_rules(samples.scheduler, coverage_id), samples.raised_before(own)
    # What an older version left undone went to its successor.
    of_version = f"AND version = {literal(own.version)}" * (samples.history.newest()[own.name].key == own.key)
    done = f"""FROM annotation_rows
               WHERE name = {literal(own.name)} AND scope = '{own.scope}' AND annotator <> 'human' {of_version}"""
    first_seq = 0 if earlier else _first_waiting(ask, own.scope, rules, done)
    if first_seq is None:
        return _NO_LAGS
    ids = ", ".join(IDS[own.scope])
    is_whole = earlier or own.scope == "session" or len(folders) > 1  # a session may have begun at any time
    targets = ask(
        f"""SELECT {target_column(own.scope)} AS target, NULL::TEXT AS "group", target_seq // {HOUR_SEQ} AS hour,
                   rate0 AS rate, sample_hash, is_there IS NULL AS waits
            FROM ({samples.targets([own])})
            LEFT JOIN (SELECT DISTINCT {ids}, true AS is_there {done}) USING ({ids}) WHERE sample_hash < rate0""",
        within={} if is_whole else {"spans": Between(max(first_seq - _STANDING_IN_SEQ, 0))},
    )
    if not targets["waits"].combine_chunks().true_count:
        return _NO_LAGS
    rules = _with_inherited(ask, samples, own, earlier, {"targets": targets, "own_rules": rules})
    cut = ask(_CUT, given={"targets": targets, "rules": rules})
    return ask(
        f"""WITH rules AS (SELECT DISTINCT target, rule, sure FROM cut WHERE rule IS NOT NULL),
                 early AS (SELECT DISTINCT target FROM cut WHERE is_early)
            SELECT target, sure, pace
            FROM ({paces("SELECT * EXCLUDE (rule, sure) FROM cut")}) ANTI JOIN early USING (target)
            UNION ALL SELECT target, 0, 0 FROM early""",
        given={"cut": cut},
    )


def _first_waiting(ask: Ask, scope: Scope, rules: pa.Table, done: str) -> int | None:
    """The `seq` at which the oldest of a rule's waiting targets began. This spares most queries a pass over spans."""
    if (key := target_column(scope)) == "target_seq":
        unit, ids = "trace_id", "trace_id, span_id"
        ruled = "rules JOIN (SELECT seq AS target, trace_id, span_id FROM span_rows) USING (target)"
    else:
        unit, ids, ruled = key, key, f"(SELECT *, target AS {key} FROM rules)"
    sql = f"SELECT min(first_seq) FROM {ruled} ANTI JOIN ({done}) USING ({ids}) WHERE {sample_hash(unit)} < probability"
    first_seq: int | None = ask(sql, given={"rules": rules})[0][0].as_py()
    return first_seq


def _with_inherited(
    ask: Ask, samples: Samples, own: Adoption, earlier: Sequence[Adoption], given: dict[str, pa.Table]
) -> pa.Table:
    """The rules of the `targets`. Whatever raised their chances in an earlier step counts as one.

    Where that step samples sessions and this one does not, a target has its `session_hash`, and no hash is `sure`.
    """
    key = target_column(own.scope)
    found = ["SELECT target::TEXT AS target, rule, sure, NULL::DOUBLE AS session_hash, 0 AS rank FROM own_rules"]
    for n, each in enumerate(earlier):
        is_nested = (each.scope == "session") == (own.scope == "session")
        hashes = "coalesce(sure, 0), NULL" if is_nested else f"0, {sample_hash('session_id')}"
        theirs = f"of{n} ON {target_column(each.scope)}::TEXT = of{n}.target::TEXT"
        given[f"rules{n}"] = read_rules(samples.scheduler, each.coverage_id)
        found.append(f"SELECT {key}::TEXT, rule, {hashes}, 1 FROM members JOIN rules{n} {theirs}")
        if through := samples.raised_through(each):
            given[f"before{n}"] = read_before(samples.scheduler, each.coverage_id)
            found.append(
                f"""SELECT {key}::TEXT, '{BACKFILL}', {hashes}, 2 FROM members LEFT JOIN before{n} {theirs}
                    WHERE target_seq <= {through:d}"""
            )
    has_sessions = any(each.scope == "session" for each in (own, *earlier))
    return ask(
        f"""WITH members AS NOT MATERIALIZED (
                FROM (SELECT seq AS target_seq, trace_id FROM span_rows {samples.own_spans})
                {"LEFT JOIN session_of_trace USING (trace_id)" * has_sessions})
            SELECT DISTINCT ON (own.target) own.target, rule, sure, session_hash
            FROM targets own JOIN ({" UNION ALL ".join(found)}) ruled ON own.target::TEXT = ruled.target
            ORDER BY rank, sure DESC, rule""",
        given=given,
    )
