"""The probabilities that rules and adaptive sampling gave to single targets."""

from collections.abc import Iterable, Sequence

import msgspec

from spanjudge.scheduler.monitor_evaluator import Key, MonitorEvaluator
from spanjudge.storage.lags import BEFORE
from spanjudge.storage.sampling import has_raised
from spanjudge.storage.sqlite import AMONG, Database, as_json


class Decision(msgspec.Struct, gc=False):
    """What was decided for one target. It owes nothing to the target's hash or to its own result."""

    target: Key  # a span's `seq`, a trace id or a session id
    first_seq: int
    last_seq: int
    probability: float
    rule: str | None = None  # the `where` of the rule that set the probability
    rate: float = 0  # the highest mean rate at which adaptive sampling has considered it
    risk: float | None = None  # its predicted chance of failing then; None while nothing was known to predict that
    base_rate: float = 0  # of its range, when a rule raised it


_COLUMNS = "target, first_seq, last_seq, probability, rule, rate, risk"


class Probabilities:
    def __init__(self, database: Database) -> None:
        self._database = database

    def any(self, evaluator: MonitorEvaluator) -> bool:
        return has_raised(self._database, evaluator.coverage_id)

    def is_adaptive(self, evaluator: MonitorEvaluator) -> bool:
        """Whether a prediction set any of them."""
        sql = "SELECT 1 FROM probabilities WHERE lane = ? AND risk IS NOT NULL LIMIT 1"
        return bool(self._database.rows(sql, (evaluator.coverage_id,)))

    def of(self, evaluator: MonitorEvaluator, targets: Sequence[Key]) -> dict[Key, Decision]:
        rows = self._database.rows(
            f"SELECT {_COLUMNS} FROM probabilities WHERE lane = ? AND target {AMONG}",
            (evaluator.coverage_id, as_json(targets)),
        )
        return {row[0]: Decision(*row) for row in rows}

    def add(self, evaluator: MonitorEvaluator, decisions: Iterable[Decision]) -> None:
        """A probability only ever rises, so a result that has counted goes on counting."""
        rows = [(evaluator.coverage_id, *msgspec.structs.astuple(each)) for each in decisions]
        with self._database.transaction() as db:
            db.executemany(  # until the target is judged, it has only the chance that it had before
                f"""INSERT OR REPLACE INTO probabilities (lane, target, first_seq, last_seq, probability)
                    SELECT ?1 || '{BEFORE}', ?2, ?3, ?4, max(?9, stored) FROM (
                        SELECT coalesce(max(probability), 0) AS stored FROM probabilities
                        WHERE lane = ?1 AND target = ?2) WHERE stored < ?5 AND (?6 IS NOT NULL OR stored > 0)""",
                rows,
            )
            db.executemany(
                f"""INSERT INTO probabilities (lane, {_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?)
                    ON CONFLICT DO UPDATE SET last_seq = max(last_seq, excluded.last_seq),
                        probability = max(probability, excluded.probability), rate = max(rate, excluded.rate),
                        rule = iif(excluded.probability > probability, excluded.rule, rule),
                        risk = iif(excluded.probability > probability, excluded.risk, risk)""",
                (row[:-1] for row in rows),
            )

    def drop(self, evaluator: MonitorEvaluator, *, after: int) -> None:
        """For the targets that began past this `seq`, when they are to be sampled anew."""
        sql = "DELETE FROM probabilities WHERE lane IN (?1, ?1 || ?3) AND last_seq > ?2 AND first_seq > ?2"
        self._database.rows(sql, (evaluator.coverage_id, after, BEFORE))
