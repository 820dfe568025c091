"""Which ranges of stored spans each evaluator has sampled, and at which rate."""

from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.selection import Covered, Window
from spanjudge.storage.sqlite import Database


class Coverage:
    def __init__(self, database: Database) -> None:
        self._database = database

    def of(self, evaluator: MonitorEvaluator) -> list[Covered]:
        rows = self._database.rows(
            "SELECT DISTINCT * FROM coverage WHERE lane = ? ORDER BY low", (evaluator.coverage_id,)
        )
        return [Covered(low, high, rate, bool(live), Window(*window)) for _, low, high, rate, live, *window in rows]

    def add(self, evaluator: MonitorEvaluator, covered: Covered) -> None:
        """A live range that goes on from the last one, at the same rate, extends it."""
        if covered.live and self._database.rows(
            "UPDATE coverage SET high = ? WHERE lane = ? AND high = ? AND rate = ? AND live RETURNING 1",
            (covered.high, evaluator.coverage_id, covered.low, covered.rate),
        ):
            return
        row = (covered.low, covered.high, covered.rate, covered.live, covered.window.since_us, covered.window.until_us)
        self._database.rows("INSERT INTO coverage VALUES (?, ?, ?, ?, ?, ?, ?)", (evaluator.coverage_id, *row))
