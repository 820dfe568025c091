"""Keeps the monitors' history. Serving and backfills adopt a definition; previews, dry runs and diffs do not."""

import ast
import hashlib
from collections.abc import Iterable
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from spanjudge.evaluators.pass_mark import PassMark
from spanjudge.evaluators.spec import EvaluatorSpec
from spanjudge.execution.definition import EvaluatorDefinition, EvaluatorInfo
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.spec import MonitorSpec
from spanjudge.storage.filters import parse_filter
from spanjudge.storage.folder import Folder
from spanjudge.storage.history import Adoption, History, changing, merged, read_history


def adopt_served(folder: Folder, evaluators: Iterable[MonitorEvaluator]) -> None:
    """Make these current, and their monitors the only ones in use."""
    with changing(folder.path) as history:
        history.monitors = {}
        for evaluator in evaluators:
            _add(history, adoption_of(evaluator, _now(folder)))
            history.monitors[evaluator.monitor] = "server"


def adopt_backfilled(folder: Folder, evaluators: Iterable[MonitorEvaluator]) -> None:
    """Make these current. What a running server has stays current, since it goes on writing results."""
    with changing(folder.path) as history:
        serving = [name for name, user in history.monitors.items() if user == "server" and folder.has_server()]
        served = [each for name in serving for each in history.of(name)]
        for evaluator in evaluators:
            _add(history, adoption_of(evaluator.narrowed_from or evaluator, _now(folder)))
            history.monitors[evaluator.monitor] = "server" if evaluator.monitor in serving else "backfill"
        for each in served:
            _add(history, msgspec.structs.replace(each, adopted_at=_now(folder)))


def note_trial(folder: Folder, evaluator: MonitorEvaluator) -> None:
    """Call it before the first result is stored. Its results count for nothing until it is adopted."""
    with changing(folder.path) as history:
        if evaluator.version_key not in history.trials:
            history.trials.append(evaluator.version_key)


def identified(data: Path, evaluator: MonitorEvaluator) -> MonitorEvaluator:
    """The evaluator under the version and the coverage id that the folder knows it by.

    A filter keeps the id of its first spelling, so that no stored id depends on how a release reads filters.
    """
    adoptions = [each for each in read_history(data).adoptions if each.name == evaluator.name]
    evaluator = replace(evaluator, stored_version=_stored_version(adoptions, evaluator.info))
    same = (
        each.coverage_id
        for each in reversed(adoptions)
        if (each.monitor, each.scope, each.version) == (evaluator.monitor, evaluator.spec.scope, evaluator.version)
        and parse_filter(each.where).meaning == evaluator.filter.meaning
    )
    return replace(evaluator, stored_coverage_id=next(same, evaluator.coverage_id))


def earlier_versions(folder: Folder, evaluator: MonitorEvaluator, *more: Folder) -> list[MonitorEvaluator]:
    """The evaluator under each other version, filter and scope that its monitor has run, newest first.

    These sample nothing new. `more` folders are read as one with the first.
    """
    others: dict[object, Adoption] = {}
    for each in reversed(merged(read_history(own.path) for own in (folder, *more)).adoptions):
        if (each.monitor, each.name) == (evaluator.monitor, evaluator.name):
            # Each folder's id is that of its own first spelling of the filter.
            others.setdefault(_sample_of(each) if more else each.coverage_id, each)
    others.pop((evaluator.version_key, evaluator.filter.meaning) if more else evaluator.coverage_id, None)
    return [_stopped(as_adopted(each, evaluator.definition)) for each in others.values()]


def as_run_in(folder: Folder, evaluator: MonitorEvaluator) -> tuple[MonitorEvaluator, bool]:
    """The same version and filter, with the coverage id and rate that they have in this one of several folders.

    Also whether the folder still runs them.
    """
    history, wanted = read_history(folder.path), (evaluator.version_key, evaluator.filter.meaning)
    for each in reversed(history.adoptions):
        if each.monitor == evaluator.monitor and _sample_of(each) == wanted:
            own = as_adopted(each, evaluator.definition)
            return (own, True) if each in history.of(each.monitor) else (_stopped(own), False)
    return _stopped(evaluator), False


def _sample_of(adoption: Adoption) -> object:
    return adoption.key, parse_filter(adoption.where).without_own_projects().meaning


def _stopped(evaluator: MonitorEvaluator) -> MonitorEvaluator:
    return replace(evaluator, spec=evaluator.spec.model_copy(update={"sample": 0}))


def as_adopted(adoption: Adoption, definition: EvaluatorDefinition) -> MonitorEvaluator:
    """For reading its results, not for running it. `definition` supplies what the history does not have."""
    if adoption.evaluator_spec is not None:
        definition = replace(definition, spec=EvaluatorSpec.model_validate(adoption.evaluator_spec))
    info = EvaluatorInfo(
        version=adoption.own_hash or adoption.version,
        kind=adoption.kind,
        direction=adoption.direction,
        fields=None if adoption.fields is None else frozenset(adoption.fields),
        pass_mark=PassMark(**adoption.pass_mark),
        choices=adoption.choices,
        prompt=adoption.prompt,
        annotations=None if adoption.annotations is None else frozenset(adoption.annotations),
    )
    spec = MonitorSpec.model_validate(adoption.monitor_spec)
    return MonitorEvaluator(
        adoption.monitor,
        spec,
        definition,
        info,
        stored_version=adoption.version,
        stored_coverage_id=adoption.coverage_id,
    )


def adoption_of(evaluator: MonitorEvaluator, at: datetime) -> Adoption:
    info, judge = evaluator.info, evaluator.definition.judge
    return Adoption(
        monitor=evaluator.monitor,
        name=evaluator.name,
        version=evaluator.version,
        own_hash=info.version,
        adopted_at=at,
        scope=evaluator.spec.scope,
        where=evaluator.spec.where,
        coverage_id=evaluator.coverage_id,
        monitor_spec=evaluator.spec.model_dump(mode="json", exclude_defaults=True),
        evaluator_spec=evaluator.definition.spec.model_dump(mode="json", exclude_defaults=True),
        kind=info.kind,
        direction=info.direction,
        fields=None if info.fields is None else sorted(info.fields),
        pass_mark=asdict(info.pass_mark),
        model=judge.model if judge else None,
        prompt=info.prompt,
        choices=info.choices,
        code={str(path): _code_digest(info.sources.code[name]) for name, path in info.sources.modules.items()},
        annotations=None if info.annotations is None else sorted(info.annotations),
    )


def code_was_edited(adoption: Adoption, base_dir: Path) -> bool:
    """Whether a module of the user's differs by more than comments and layout. The version may still be the same."""
    try:
        return any(_code_digest((base_dir / path).read_bytes()) != known for path, known in adoption.code.items())
    except (OSError, SyntaxError, ValueError):
        return True


def _code_digest(code: bytes) -> str:
    return hashlib.sha256(ast.unparse(ast.parse(code)).encode(errors="backslashreplace")).hexdigest()[:12]


def _stored_version(adoptions: list[Adoption], info: EvaluatorInfo) -> str:
    """Results of 0.1.0 may be under a hash that it gave to several evaluators. The first to be adopted keeps them."""
    for each in adoptions:
        if info.version in (each.own_hash, each.version):
            return each.version
    free = {each.version for each in adoptions} - {each.version for each in adoptions if each.own_hash}
    return next((former for former in info.former_versions if former in free), info.version)


def _add(history: History, new: Adoption) -> None:
    """Unless that would change nothing."""
    last = next((each for each in history.of(new.monitor) if each.name == new.name), None)
    unchanged = last is not None and last == msgspec.structs.replace(new, adopted_at=last.adopted_at)
    if not unchanged or history.newest()[new.name].version != new.version:
        history.adoptions.append(new)


def _now(folder: Folder) -> datetime:
    return datetime.fromtimestamp(folder.inbox.clock(), UTC)
