"""Lets annotations that no monitor makes, such as users' feedback, stand in for a monitor in reports and alerts."""

from collections.abc import Mapping
from pathlib import Path

from spanjudge.evaluators.spec import EvaluatorSpec
from spanjudge.execution.definition import EvaluatorDefinition, EvaluatorInfo
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.spec import MonitorSpec
from spanjudge.storage.annotations import Scope
from spanjudge.storage.reader import Reader

# Feedback often has only a label.
GOOD_LABELS = ("up", "thumbs_up", "thumbs-up", "👍", "like", "positive", "good", "pass", "passed", "correct")
BAD_LABELS = ("down", "thumbs_down", "thumbs-down", "👎", "dislike", "negative", "bad", "fail", "failed", "incorrect")

_WORTHS = dict.fromkeys(GOOD_LABELS, 1.0) | dict.fromkeys(BAD_LABELS, 0.0)
LABEL_SCORE = f"CASE WHEN lower(trim(label)) IN {GOOD_LABELS} THEN 1 WHEN lower(trim(label)) IN {BAD_LABELS} THEN 0 END"


def stand_in(
    name: str, scope: Scope = "trace", version: str = "", worths: Mapping[str, float] | None = None
) -> MonitorEvaluator:
    """The one evaluator of a monitor, both of this name. It can be read, and never run."""
    definition = EvaluatorDefinition(name, EvaluatorSpec(python="unknown:unknown"), None, Path())
    info = EvaluatorInfo(version, "code", "maximize", frozenset(), choices=dict(worths or {}))
    return MonitorEvaluator(name, MonitorSpec(scope=scope, evaluators=[name]), definition, info, is_outside=True)


def stand_ins(reader: Reader, name: str) -> list[MonitorEvaluator]:
    """One for each scope and version that is stored under the name: the commonest scope first, then the newest.

    Good and bad labels count as 1 and 0, unless the stored scores have another scale.
    """
    rows = reader.rows(
        """SELECT scope, coalesce(version, '') AS version,
                  count(score) FILTER (score BETWEEN 0 AND 1) = count(score) AS within_0_1
           FROM annotation_rows WHERE name = ? AND monitor IS NULL GROUP BY 1, 2
           ORDER BY sum(count(*)) OVER (PARTITION BY scope) DESC, scope, min(seq) DESC""",
        [name],
    )
    return [stand_in(name, row["scope"], row["version"], _WORTHS if row["within_0_1"] else None) for row in rows]


def scored_names(reader: Reader) -> list[str]:
    """Those of annotations from outside that have a mean, the commonest first."""
    found = reader.table(
        f"""SELECT name FROM annotation_rows WHERE monitor IS NULL AND coalesce(score, {LABEL_SCORE}) IS NOT NULL
            GROUP BY 1 ORDER BY count(*) DESC, name"""
    )
    return list(found[0].to_pylist())
