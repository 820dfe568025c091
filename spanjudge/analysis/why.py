"""What each monitor did with one trace, span or session, and why."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from spanjudge.analysis.target_status import target_status
from spanjudge.analysis.votes import has_peoples_labels, peoples_labels
from spanjudge.errors import NotFound
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.state import State
from spanjudge.scheduler.state.probabilities import Decision
from spanjudge.storage.annotations import IDS
from spanjudge.storage.lookup import members, session_members
from spanjudge.storage.reader import Reader, Row
from spanjudge.storage.sampling import target_column
from spanjudge.storage.views.results import is_named
from spanjudge.storage.within import Among
from spanjudge.text import as_hex_id, well_formed


@dataclass(frozen=True)
class Explanation:
    monitor: str
    name: str
    version: str
    scope: str
    trace_id: str | None
    span_id: str | None
    position: int | None
    session_id: str | None
    stage: str  # one of the ledger's, or not_seen
    cause: str
    probability: float | None = None  # of its being sampled
    raised_by: str | None = None  # the `where` of a rule, or "adaptive"


def why(reader: Reader, state: State, monitors: Mapping[str, Sequence[MonitorEvaluator]], id: str) -> list[Explanation]:
    """One explanation for each evaluator and each target that is, holds or lies within the thing with this id."""
    seqs, one_span = _named(reader, id)
    if not seqs:
        raise NotFound(f"no stored trace, span or session has the id {id!r}; `spanjudge status` shows what was refused")
    explanations, with_people = [], has_peoples_labels(reader)
    for evaluators in monitors.values():
        scope, own = evaluators[0].spec.scope, seqs
        if scope == "session":
            own = session_members(reader, seqs)
        # A log record that the evaluator has yet to read will bring a job, as a new span does.
        last_seq = "greatest(seq, (SELECT max(seq) FROM log_rows WHERE NOT imported))"
        if triggers := frozenset().union(*(evaluator.triggers for evaluator in evaluators)):  # and so will a result
            last_seq = f"greatest({last_seq}, (SELECT max(seq) FROM result_arrivals WHERE {is_named(triggers)}))"
        sql = target_status(state, evaluators, {"imported": "imported", "last_seq": last_seq})
        labels = " ".join(
            f"LEFT JOIN ({peoples_labels(evaluator, f'human{n}')}) USING ({', '.join(IDS[scope])})"
            for n, evaluator in enumerate(evaluators if with_people else ())
        )
        rows = reader.rows(f"FROM ({sql}) {labels} ORDER BY target_seq, position", within={"spans": Among(own)})
        rows = [row for row in rows if one_span is None or row["span_id"] in (None, one_span)]
        for n, evaluator in enumerate(evaluators):
            about = (evaluator.monitor, evaluator.name, evaluator.version, scope)
            for row in rows:
                ids = (row["trace_id"], row["span_id"], row["position"], row["session_id"])
                probability = row[f"rate{n}"] if row["matches"] else None
                decided = _own_decision(state, evaluator, row, probability)
                cause = _cause(state, evaluator, n, row, decided)
                if decided and row[f"stage{n}"] != "not_sampled":
                    cause += f" (sampled with a probability of {probability:.4g}{_set_by(decided)})"
                if said := _verdict(row.get(f"human{n}_score"), row.get(f"human{n}_label")):
                    cause += f" (a person gave it {said}, which takes its place in results, filters and exports)"
                stage, raised_by = row[f"stage{n}"] or "not_seen", (decided.rule or "adaptive") if decided else None
                explanations.append(Explanation(*about, *ids, stage, cause, probability, raised_by))
            if not rows:
                lack = "it has no session id" if scope == "session" else "it has no retrieved documents"
                explanations.append(Explanation(*about, None, None, None, None, "not_seen", lack))
    return explanations


def _named(reader: Reader, id: str) -> tuple[list[int], str | None]:
    """The spans of the traces that the id leads to and, if it is a span's, that span's id."""
    hex_id = as_hex_id(id) or ""
    if len(hex_id) == 16:  # span ids have no lookup, so only these cost a pass over the store
        found = reader.table("SELECT DISTINCT trace_id FROM span_rows WHERE span_id = ?", [hex_id])
        if found.num_rows:
            return members(reader, "trace", found["trace_id"].to_pylist()), hex_id
    of_trace = members(reader, "trace", [hex_id]) if len(hex_id) == 32 else []
    return sorted({*of_trace, *members(reader, "session", reader.stored_forms(well_formed(id)))}), None


def _own_decision(state: State, evaluator: MonitorEvaluator, row: Row, probability: float | None) -> Decision | None:
    """What set the target's probability, unless that is just the rate of its range."""
    target = row[target_column(evaluator.spec.scope)]
    own = state.probabilities.of(evaluator, [target]).get(target) if probability else None
    return own if own and math.isclose(own.probability, probability or 0) else None


def _set_by(own: Decision) -> str:
    if own.rule:
        return f", set by the rule {own.rule}"
    if own.risk is None:
        return ", the same as for others, as adaptive sampling had found nothing that predicts failure"
    return f", which adaptive sampling set for a predicted risk of failure of {own.risk:.1%}"


def _cause(state: State, evaluator: MonitorEvaluator, n: int, row: Row, own: Decision | None) -> str:
    backfill = f"`spanjudge backfill {evaluator.monitor}` would evaluate it"
    match row[f"stage{n}"]:
        case None | "filtered_out" if not row["matches"]:
            where = evaluator.spec.where
            if evaluator.filter.results and row[f"status{n}"]:
                return f"it has a result, but does not match the filter now, so the figures leave it out: {where}"
            if names := " or ".join(evaluator.filter.results):
                return f"it does not match the filter, unless a new result of {names} changes that: {where}"
            return (
                f"it does not match the filter: {where}" if where else "it is a trace of one of spanjudge's experiments"
            )
        case None:
            origin = (
                "it was imported" if row["imported"] else "it arrived before this monitor, filter or version was live"
            )
            if row[f"status{n}"]:
                return f"it has a result from another run, which the monitor's figures leave out: {origin}"
            return f"{origin}, and no backfill has covered it"
        case "not_sampled" if not row[f"rate{n}"]:
            return f"the monitor was paused, or its sample rate was 0; {backfill}"
        case "not_sampled" if own:
            chance = f"its probability was {own.probability:.4g}{_set_by(own)}"
            return f"not in the sample (its hash is {row['sample_hash']:.4f}); {chance}"
        case "not_sampled" if evaluator.spec.is_selective and (waits := _waits_for(state, evaluator, row)):
            return f"it is not in the base sample, and may yet get a higher probability; {waits}"
        case "not_sampled":
            paced = (
                "; the rate was lowered to keep within a budget"
                if row[f"rate{n}"] < evaluator.spec.base_rate(evaluator.spec.sample) and evaluator.judge
                else ""
            )
            return f"not in the {row[f'rate{n}'] * 100:.4g}% sample (its hash is {row['sample_hash']:.4f}){paced}"
        case "waiting":
            return _waits_for(state, evaluator, row) or f"it has no job; {backfill}"
        case "scored":
            result = _verdict(row[f"score{n}"], row[f"label{n}"])
            return f"{result}: {row[f'explanation{n}']}" if row[f"explanation{n}"] else result
        case "failed" if (job := state.queue(evaluator).job(row[evaluator.key_column])) and job.reason == "retry":
            return f"{row[f'explanation{n}']}; it will be tried again"
        case _:
            return str(row[f"explanation{n}"])


def _verdict(score: float | None, label: str | None) -> str:
    given = {"score": score and round(score, 4), "label": label}
    return ", ".join(f"{name} {value}" for name, value in given.items() if value is not None)


def _waits_for(state: State, evaluator: MonitorEvaluator, row: Row) -> str | None:
    queue = state.queue(evaluator)
    job, cursor = queue.job(row[evaluator.key_column]), queue.cursor()
    if cursor is None or (job is None and row["last_seq"] <= cursor):
        return None
    if not state.folder.has_server():
        return "no server is running; it will be evaluated when one starts"
    if state.paused.get(evaluator.monitor):
        return "the monitor is paused"
    if held := state.held.get(evaluator.queue_id):
        return held
    if job and job.status == "running":
        return "it is being evaluated"
    if job is None or job.due_s <= state.folder.inbox.clock():
        return "it waits its turn in the queue"
    reasons = {
        "quiet": f"it must be quiet for {evaluator.spec.quiet_s:g} s",
        "root": "its root span has not arrived",
        "logs": "its content may still come as log records",
        "retry": "an attempt failed",
        "held": "evaluation was held up",
    }
    return f"{reasons[job.reason]}; it waits until {datetime.fromtimestamp(job.due_s, UTC):%Y-%m-%d %H:%M:%S} UTC"
