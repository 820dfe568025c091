"""Keeps a mean fair while a rule's targets wait for the judge.

Late feedback lowers the weight of the targets that were judged anyway, and queues the rest. Until those are judged,
as under a spent budget, the very targets that the rule singles out would be all but missing from the mean.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from spanjudge.analysis.shards import in_each_folder
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.state import State
from spanjudge.storage import compute as pc
from spanjudge.storage.reader import Reader
from spanjudge.storage.sampling import weight

NEGLIGIBLE = 0.98  # a live monitor always has a few targets under way


def with_rules_caught_up(
    reader: Reader, state: State, evaluator: MonitorEvaluator, targets: pa.Table, n: int = 0
) -> tuple[pa.Table, set[Any]]:
    """`targets`, with a rule's `rateN` lowered by as much as its targets lag behind the others of their `group`.

    So those that are done stand for those that wait. They need `target` and `stageN`. Also gives the changed groups.
    """
    waiting = targets["target"].filter(pc.equal(targets[f"stage{n}"].cast(pa.string()), "waiting"))
    folders = in_each_folder(state, evaluator)
    keys = [key // len(folders) if isinstance(key, int) else key for key in waiting.to_pylist()]  # see `target_status`
    if not any(each.rule for own, known in folders for each in own.probabilities.of(known, keys).values()):
        return targets, set()
    rules = {
        key * len(folders) + number if isinstance(key, int) else key: rule
        for number, (own, known) in enumerate(folders)
        for key, rule in own.probabilities.rules(known).items()
    }
    given = {"targets": targets, "rules": pa.table({"target": list(rules), "rule": list(rules.values())})}
    w = weight(f"rate{n}")
    lags = reader.table(
        f"""SELECT "group" AS of_group, rule AS of_rule,
                   done / coalesce(nullif(max(done) FILTER (rule IS NULL) OVER (PARTITION BY "group"), 0), 1) AS pace
            FROM (SELECT "group", rule, coalesce(sum({w}) FILTER (stage{n} <> 'waiting'), 0) / sum({w}) AS done
                  FROM targets LEFT JOIN rules USING (target) WHERE stage{n} <> 'not_sampled' GROUP BY ALL)
            QUALIFY rule IS NOT NULL AND 0 < pace AND pace < {NEGLIGIBLE}""",
        given=given,
    )
    lowered = reader.table(
        f"""SELECT targets.* REPLACE (rate{n} * coalesce(pace, 1) AS rate{n})
            FROM targets LEFT JOIN rules USING (target)
            LEFT JOIN lags ON rule = of_rule AND "group" IS NOT DISTINCT FROM of_group""",
        given=given | {"lags": lags},
    )
    return lowered, set(lags["of_group"].to_pylist())


def held_steps(state: State, running: Sequence[MonitorEvaluator], read: Iterable[str]) -> list[str]:
    """A warning for each evaluator with rules that is held, of those whose results are `read` or lead to those.

    Its targets that wait have no result to match a filter by, so nothing further on can stand for them.
    """
    names = list(dict.fromkeys(read))
    for name in names:  # which grows
        names += {step for each in running if each.name == name for step in each.filter.results}.difference(names)
    held = {
        evaluator.name: reason
        for evaluator in running
        if evaluator.name in names and evaluator.spec.oversample
        for own, known in in_each_folder(state, evaluator)
        if (reason := own.held.get(known.queue_id))
    }
    return [
        f"these figures depend on {name}, and may count too few of the targets that its rules select: {reason}"
        for name, reason in held.items()
    ]
