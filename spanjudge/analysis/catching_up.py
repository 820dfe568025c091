"""Keeps each group's mean fair while targets wait that joined the sample late. `storage.lags` says how."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from spanjudge.analysis.shards import in_each_folder
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.state import State
from spanjudge.storage import compute as pc
from spanjudge.storage.lags import HOUR_SEQ, NEGLIGIBLE, paces, read_rules
from spanjudge.storage.reader import Reader
from spanjudge.storage.samples import Samples


def with_rules_caught_up(
    reader: Reader, state: State, evaluator: MonitorEvaluator, targets: pa.Table, n: int = 0
) -> tuple[pa.Table, set[Any]]:
    """`targets`, with a rule's `rateN` lowered by as much as its targets lag behind the others of their `group`.

    They need `target`, `target_seq`, `sample_hash` and `stageN`. Also gives the changed groups.
    """
    folders = in_each_folder(state, evaluator)
    in_folders = [known for _, known in folders]
    if evaluator.filter.results and _inherits(reader, in_folders):
        return _lowered(reader, targets, n, _of_whole_store(reader, targets, in_folders))
    waiting = targets["target"].filter(pc.equal(targets[f"stage{n}"].cast(pa.string()), "waiting"))
    keys = [key // len(folders) if isinstance(key, int) else key for key in waiting.to_pylist()]  # see `target_status`
    if not any(each.rule for own, known in folders for each in own.probabilities.of(known, keys).values()):
        return targets, set()
    rules = {
        row["target"] * len(folders) + number if isinstance(row["target"], int) else row["target"]: row
        for number, (own, known) in enumerate(folders)
        for row in read_rules(own.database, known.coverage_id).to_pylist()
    }
    own = f"""SELECT target, "group", target_seq // {HOUR_SEQ * len(folders)} AS hour, rate{n} AS rate, sample_hash,
                     stage{n} = 'waiting' AS waits FROM targets"""
    lags = reader.table(
        f"""SELECT target AS of_target, "group" AS of_group, pace FROM ({paces(own)}) WHERE share < {NEGLIGIBLE}""",
        given={
            "targets": targets,
            "rules": pa.Table.from_pylist([row | {"target": key} for key, row in rules.items()]),
        },
    )
    return _lowered(reader, targets, n, lags)


def _inherits(reader: Reader, in_folders: Sequence[MonitorEvaluator]) -> bool:
    """Whether it is a later step of a cascade whose earlier steps have raised chances."""
    for number, known in enumerate(in_folders):
        samples = Samples(reader.folders, number)
        if (own := samples.adoption(known.coverage_id)) and samples.raised_before(own):
            return True
    return False


def _of_whole_store(reader: Reader, targets: pa.Table, in_folders: Sequence[MonitorEvaluator]) -> pa.Table:
    """The paces that `results` has, since a caller may have read only the targets that are done."""
    is_number = pa.types.is_integer(targets["target"].type)
    lags = (
        f"""SELECT {f"target::BIGINT * {len(in_folders)} + {number}" if is_number else "target"} AS target, pace
            FROM lags_{number}_{known.coverage_id}"""
        for number, known in enumerate(in_folders)
    )
    return reader.table(
        f"""SELECT target AS of_target, "group" AS of_group, max(pace) AS pace
            FROM targets JOIN ({" UNION ALL ".join(lags)}) USING (target) GROUP BY ALL""",
        given={"targets": targets},
    )


def _lowered(reader: Reader, targets: pa.Table, n: int, lags: pa.Table) -> tuple[pa.Table, set[Any]]:
    lowered = reader.table(
        f"""SELECT targets.* REPLACE (rate{n} * coalesce(nullif(pace, 0), 1) AS rate{n})
            FROM targets LEFT JOIN lags ON target = of_target AND "group" IS NOT DISTINCT FROM of_group
            WHERE pace IS DISTINCT FROM 0 OR stage{n} = 'waiting'""",
        given={"targets": targets, "lags": lags},
    )
    return lowered, set(lags["of_group"].to_pylist())
