"""Which ranges of stored spans each evaluator has sampled, and at which rate."""

from collections.abc import Iterable

from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.storage.sampling import Covered, read_coverage
from spanjudge.storage.sqlite import Database


class Coverage:
    def __init__(self, database: Database) -> None:
        self._database = database

    def of(self, evaluator: MonitorEvaluator) -> list[Covered]:
        return read_coverage(self._database, evaluator.coverage_id)

    def add(self, evaluator: MonitorEvaluator, covered: Covered) -> None:
        """A live range that goes on from the last one, at the same rate, extends it."""
        if covered.live and self._database.rows(
            "UPDATE coverage SET high = ? WHERE lane = ? AND high = ? AND rate = ? AND live RETURNING 1",
            (covered.high, evaluator.coverage_id, covered.low, covered.rate),
        ):
            return
        row = (covered.low, covered.high, covered.rate, covered.live, covered.window.since_us, covered.window.until_us)
        self._database.rows("INSERT INTO coverage VALUES (?, ?, ?, ?, ?, ?, ?)", (evaluator.coverage_id, *row))

    def add_spans(self, evaluator: MonitorEvaluator, spans: Iterable[tuple[int, float]]) -> None:
        """Cover single spans, each given by its `seq` and rate, and with them their traces or sessions."""
        sql = "INSERT INTO coverage (lane, low, high, rate, live) VALUES (?1, ?2 - 1, ?2, ?3, true)"
        for seq, rate in spans:
            self._database.rows(sql, (evaluator.coverage_id, seq, rate))

    def live(self, coverage_id: str) -> list[Covered]:
        return [part for part in read_coverage(self._database, coverage_id) if part.live]

    def end(self, evaluator: MonitorEvaluator) -> int:
        """The last `seq` whose live rate is fixed."""
        sql = "SELECT high FROM coverage WHERE lane = ? AND live ORDER BY high DESC LIMIT 1"
        return next((int(high) for (high,) in self._database.rows(sql, (evaluator.coverage_id,))), 0)

    def next_after(self, evaluator: MonitorEvaluator, seq: int) -> Covered | None:
        """The first live range past this `seq`, cut so that it starts no earlier."""
        rows = self._database.rows(
            """SELECT max(low, ?2), high, rate FROM coverage WHERE lane = ?1 AND live AND high > ?2
               ORDER BY high LIMIT 1""",
            (evaluator.coverage_id, seq),
        )
        return next((Covered(low, high, rate, True) for low, high, rate in rows), None)

    def lower(self, coverage_id: str, *, after: int, rate: float) -> None:
        self._from(coverage_id, after, "UPDATE coverage SET rate = min(rate, ?)", rate)

    def move(self, coverage_id: str, to_id: str, *, after: int) -> None:
        self.drop(to_id, after=after)
        self._from(coverage_id, after, "UPDATE coverage SET lane = ?", to_id)

    def drop(self, coverage_id: str, *, after: int) -> None:
        self._from(coverage_id, after, "DELETE FROM coverage")

    def _from(self, coverage_id: str, seq: int, change: str, *values: object) -> None:
        """Change the live ranges past this `seq`, after cutting in two the one that holds it. Needs a transaction."""
        run, across = self._database.rows, "WHERE lane = ?1 AND live AND low < ?2 AND ?2 < high"
        run(
            f"""INSERT INTO coverage (lane, low, high, rate, live)
                SELECT lane, ?2, high, rate, live FROM coverage {across}""",
            (coverage_id, seq),
        )
        run(f"UPDATE coverage SET high = ?2 {across}", (coverage_id, seq))
        run(f"{change} WHERE lane = ? AND live AND low >= ?", (*values, coverage_id, seq))
