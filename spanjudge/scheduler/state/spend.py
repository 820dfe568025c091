"""What judges have cost, by UTC day, monitor and judge."""

from dataclasses import dataclass
from datetime import UTC, datetime

from spanjudge.scheduler.monitor_evaluator import Cap
from spanjudge.storage.inbox import Inbox
from spanjudge.storage.sqlite import Database


@dataclass(frozen=True)
class MonitorSpend:
    usd_today: float
    calls_today: int
    usd_total: float


class Spend:
    def __init__(self, database: Database, inbox: Inbox) -> None:
        self._database, self._inbox = database, inbox

    def today(self) -> str:
        return datetime.fromtimestamp(self._inbox.clock(), UTC).date().isoformat()

    def add(self, day: str, monitor: str, judge: str | None, *, budgeted: bool, usd: float, calls: int) -> None:
        """Only what is `budgeted` counts against the daily caps."""
        self._database.rows(
            """INSERT INTO spend VALUES (?, ?, ?, ?, ?, ?)
               ON CONFLICT DO UPDATE SET usd = usd + excluded.usd, calls = calls + excluded.calls""",
            (day, monitor, judge, budgeted, usd, calls),
        )

    def against(self, cap: Cap) -> float:
        """What counts against the cap so far today, with the calls under way."""
        sql = f"""SELECT total({cap.unit}) FROM spend WHERE day = ?1 AND budgeted
                  AND (?2 IS NULL OR monitor = ?2) AND (?3 IS NULL OR judge = ?3)"""
        return float(self._database.rows(sql, (self.today(), cap.monitor, cap.judge))[0][0])

    def of(self, monitor: str) -> MonitorSpend:
        ((usd_today, calls_today, usd_total),) = self._database.rows(
            """SELECT total(usd) FILTER (WHERE day = ?1), total(calls) FILTER (WHERE day = ?1), total(usd)
               FROM spend WHERE monitor = ?2""",
            (self.today(), monitor),
        )
        return MonitorSpend(round(usd_today, 9), int(calls_today), round(usd_total, 9))
