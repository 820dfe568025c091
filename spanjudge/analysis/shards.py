"""Whether several folders can give one right report. `target_status` gives each target its own folder's sample."""

import logging
from collections.abc import Iterable, Sequence

from spanjudge.durations import in_utc
from spanjudge.errors import UsageError
from spanjudge.scheduler.adoption import as_run_in
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.state import State
from spanjudge.storage.pseudonyms import PSEUDONYM, existing_id_key
from spanjudge.storage.reader import Reader
from spanjudge.storage.sampling import per_target

MOST_SPLIT = 0.01  # a change of routes splits the few that are under way
MOST_BEHIND_S = 2 * 3_600  # backups on the default schedule are up to an hour apart

log = logging.getLogger(__name__)


def in_each_folder(state: State, evaluator: MonitorEvaluator) -> list[tuple[State, MonitorEvaluator]]:
    """Each folder's state, with the evaluator as that state knows it."""
    is_alike = evaluator.is_outside or not state.others
    return [(own, evaluator if is_alike else as_run_in(own.folder, evaluator)[0]) for own in (state, *state.others)]


def require_one_view(reader: Reader, evaluators: Sequence[MonitorEvaluator], by: Iterable[str] = ()) -> None:
    """Refuse what no figure could be right about, and warn of what the figures leave out."""
    if len(reader.folders) == 1:
        return
    monitored = [each for each in evaluators if not each.is_outside]
    columns = [*by, *("session_id" for each in evaluators if each.spec.scope == "session")]
    if problem := _unlike_ids(reader, " ".join(columns)):
        raise UsageError(f"{problem}; read the folders one at a time")
    for evaluator in {(each.spec.scope, each.filter.meaning): each for each in monitored}.values():
        _require_whole(reader, evaluator)
    _warn_of_old_backups(reader)
    for evaluator in monitored:
        if behind := [folder.location for folder in reader.folders if not as_run_in(folder, evaluator)[1]]:
            log.warning(
                "version %s of %s, with its current filter, is not what %s last ran in %s, so its figures may leave "
                "out the traffic there",
                *(evaluator.version, evaluator.name, evaluator.monitor, " or ".join(behind)),
            )


def warn_of_unlike_ids(reader: Reader, query: str) -> None:
    """A user's SQL is not refused, since it may only list the ids."""
    if problem := _unlike_ids(reader, query):
        log.warning("%s, and a count or a group by it takes one for several", problem)


def _warn_of_old_backups(reader: Reader) -> None:
    """A shard whose backups have stopped would drop out of the recent figures unseen."""
    newest_s = max(folder.as_of_s or folder.inbox.clock() for folder in reader.folders)
    for folder in reader.folders:
        if folder.as_of_s and newest_s - folder.as_of_s > MOST_BEHIND_S:
            log.warning(
                "%s was last backed up at %s, so the figures since then leave out its traffic",
                *(folder.location, in_utc(folder.as_of_s)),
            )


def _unlike_ids(reader: Reader, text: str) -> str | None:
    """Why one user or session may count as several, if the text names a column where that is so."""
    named = [column for column in ("user_id", "session_id") if column in text.lower()]
    if named and len({existing_id_key(folder.path) for folder in reader.folders}) > 1:
        for column in named:
            if reader.rows(f"SELECT 1 FROM span_rows WHERE regexp_full_match({column}, ?) LIMIT 1", [PSEUDONYM]):
                return f"the folders do not share one id.key, so the same {column} is stored differently in each"
    return None


def _require_whole(reader: Reader, evaluator: MonitorEvaluator) -> None:
    """A server scores its part of a trace or session as if it were the whole."""
    scope, where = evaluator.spec.scope, evaluator.filter
    if scope not in ("trace", "session"):
        return
    key, spans = f"{scope}_id", "span_folders" + (" JOIN session_of_trace USING (trace_id)" * (scope == "session"))
    matching = f"SELECT {key} FROM ({per_target(scope, where.source, {}, matching=where.sql)}) WHERE matches"
    (counts,) = reader.rows(
        f"""SELECT count(*) AS targets, count(*) FILTER (in_one < in_all) AS split
            FROM (SELECT max(spans) FILTER (folder IS NOT NULL) AS in_one, max(spans) AS in_all
                  FROM (SELECT {key}, folder, count(DISTINCT hash(trace_id, span_id)) AS spans
                        FROM {spans} SEMI JOIN ({matching}) USING ({key}) GROUP BY {key}, ROLLUP (folder))
                  GROUP BY {key})"""
    )
    found = (
        f"{counts['split']:,} of the {counts['targets']:,} {scope}s of {evaluator.monitor} are split between folders, "
        "and each server scored only its own part"
    )
    if counts["split"] > MOST_SPLIT * counts["targets"]:
        raise UsageError(f"{found}; read the folders one at a time, and send each {scope} to one server")
    if counts["split"]:
        log.warning("%s; each counts once, with its newest result", found)
