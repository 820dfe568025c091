"""Works out the history of a monitor that only 0.1.0 has run, which kept none.

The evidence is the record of what was sampled: its ids are hashes of a monitor, its filter and a version, and only a
server or a backfill ever wrote one. So a config that was never run recovers nothing.
"""

import ast
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import get_args

import msgspec

from spanjudge.evaluators.evaluator import Direction
from spanjudge.evaluators.pass_mark import PassMark
from spanjudge.execution.definition import EvaluatorDefinition, EvaluatorInfo
from spanjudge.scheduler.adoption import adoption_of
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.state import State
from spanjudge.storage import layout
from spanjudge.storage.folder import Folder
from spanjudge.storage.history import Adoption, changing, read_history
from spanjudge.storage.reader import Reader
from spanjudge.storage.sampling import coverage_ids

NOT_RUN = "not run"  # the version of a user's own evaluator, which only importing it can tell


def recover(data: Path, evaluator: MonitorEvaluator) -> None:
    """Add the evaluator's earlier versions to the history, if it has none there."""
    pair = (evaluator.monitor, evaluator.name)
    if not layout.is_data_folder(data) or not (data / layout.SCHEDULER).exists():
        return
    if pair in {(each.monitor, each.name) for each in read_history(data).adoptions}:
        return
    if found := _evidence(Folder(data), evaluator):
        with changing(data) as history:
            if pair not in {(each.monitor, each.name) for each in history.adoptions}:
                recovered = [each for each in history.adoptions if each.own_hash is None] + found
                later = [each for each in history.adoptions if each.own_hash is not None]
                history.adoptions = sorted(recovered, key=lambda each: each.adopted_at) + later
                history.monitors.setdefault(evaluator.monitor, "backfill")


def without_importing(definition: EvaluatorDefinition) -> EvaluatorInfo:
    """What can be told of a `python:` evaluator from the config, and from its source as text."""
    direction = definition.spec.direction or _declared_direction(definition)
    return EvaluatorInfo(NOT_RUN, "code", direction, frozenset(), pass_mark=PassMark(direction))


def _evidence(folder: Folder, evaluator: MonitorEvaluator) -> list[Adoption]:
    """Oldest first. The config's version is last if it has been run, or else the one that sampled last."""
    order = coverage_ids(State(folder).database)
    if not order:
        return []
    stored = Reader(folder).rows(
        """SELECT version, max(annotator) AS kind, min(received_at) AS first_at FROM annotation_rows
           WHERE name = ? AND scope = ? AND version IS NOT NULL AND annotator <> 'human' GROUP BY version""",
        [evaluator.name, evaluator.spec.scope],
    )
    info, now = evaluator.info, datetime.fromtimestamp(folder.inbox.clock(), UTC)
    own = (info.version, *info.former_versions)
    versions = dict.fromkeys(own, (info.kind, now)) | {row["version"]: (row["kind"], row["first_at"]) for row in stored}
    found = []
    for version, (kind, first_at) in versions.items():
        then = replace(evaluator, info=replace(info, kind=kind), stored_version=version, stored_coverage_id=None)
        if then.coverage_id in order:
            lost = {} if version in own else {"evaluator_spec": None, "prompt": None, "model": None}
            found.append(msgspec.structs.replace(adoption_of(then, first_at), own_hash=None, **lost))
    found.sort(key=lambda each: (each.version in own, order.index(each.coverage_id)))
    if found:  # after a revert, it was adopted again at a time that is not known
        found[-1] = msgspec.structs.replace(found[-1], adopted_at=max(each.adopted_at for each in found))
    return sorted(found[:-1], key=lambda each: each.adopted_at) + found[-1:]


def _declared_direction(definition: EvaluatorDefinition) -> Direction:
    """The `direction=` in the statement that makes the evaluator, if its module is beside the config."""
    module, _, name = (definition.spec.python or "").partition(":")
    with suppress(OSError, SyntaxError, ValueError):
        for statement in ast.parse((definition.base_dir / f"{module.replace('.', '/')}.py").read_bytes()).body:
            made = [getattr(target, "id", None) for target in getattr(statement, "targets", [])]
            for node in ast.walk(statement) if name in (getattr(statement, "name", None), *made) else ():
                if isinstance(node, ast.keyword) and node.arg in ("direction", "optimization_direction"):
                    declared = getattr(node.value, "value", None)
                    return next((each for each in get_args(Direction) if each == declared), "neutral")
    return "maximize"
