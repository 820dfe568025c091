"""What judges have cost, by UTC day, monitor and judge, and what the calls in flight may still cost.

A reservation is written as spend at once. So it holds between processes, and a crash can only overstate the spend.
"""

import os
import time
from dataclasses import dataclass
from datetime import UTC, datetime

from spanjudge.scheduler.monitor_evaluator import Cap
from spanjudge.storage.inbox import Inbox
from spanjudge.storage.sqlite import Database

LONGEST_CALL_S = 900  # an older reservation is not waited for

_UNDER_CAP = "day = ?1 AND (?2 IS NULL OR monitor = ?2) AND (?3 IS NULL OR judge = ?3)"


@dataclass(frozen=True)
class Account:
    """Who a call is charged to. A call under an allowance does not count against the daily caps."""

    monitor: str
    judge: str
    allowance: str | None


@dataclass(frozen=True)
class Reservation:
    id: int
    account: Account
    day: str
    usd: float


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

    def reserve(self, account: Account, usd: float) -> Reservation:
        """For use in the transaction that found room for it."""
        day = self.today()
        self._add(day, account, usd=usd, calls=1)
        self._database.rows(
            "INSERT INTO reservations VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)",
            (day, account.monitor, account.judge, account.allowance, usd, os.getpid(), time.time()),
        )
        return Reservation(self._database.rows("SELECT last_insert_rowid()")[0][0], account, day, usd)

    def settle(self, reservation: Reservation, *, usd: float, calls: int) -> None:
        with self._database.transaction() as db:
            self._add(reservation.day, reservation.account, usd=usd - reservation.usd, calls=calls - 1)
            db.execute(
                "DELETE FROM reservations WHERE id = ? OR day < date(?, '-1 day')", (reservation.id, reservation.day)
            )

    def against(self, cap: Cap, allowance: str | None = None) -> float:
        """What counts against a daily cap so far today, or against an allowance, with the calls in flight."""
        if allowance:
            return float(self._database.rows("SELECT total(usd) FROM allowances WHERE id = ?", (allowance,))[0][0])
        sql = f"SELECT total({cap.unit}) FROM spend WHERE budgeted AND {_UNDER_CAP}"
        return float(self._database.rows(sql, (self.today(), cap.monitor, cap.judge))[0][0])

    def in_flight(self, cap: Cap, allowance: str | None = None) -> float:
        """The part of `against` that may yet come back, because a live process is to settle it."""
        under = "allowance = ?4" if allowance else f"allowance IS ?4 AND {_UNDER_CAP}"
        by_process = self._database.rows(
            f"""SELECT pid, total({"usd" if cap.unit == "usd" else 1}) FROM reservations
                WHERE {under} AND abs(?5 - made_s) < ?6 GROUP BY pid""",
            (self.today(), cap.monitor, cap.judge, allowance, time.time(), LONGEST_CALL_S),
        )
        return float(sum(amount for pid, amount in by_process if _is_alive(pid)))

    def of(self, monitor: str) -> MonitorSpend:
        ((usd_today, calls_today, usd_total),) = self._database.rows(
            """SELECT total(usd) FILTER (WHERE day = ?1), total(calls) FILTER (WHERE day = ?1), total(usd)
               FROM spend WHERE monitor = ?2""",
            (self.today(), monitor),
        )
        return MonitorSpend(round(usd_today, 9), int(calls_today), round(usd_total, 9))

    def _add(self, day: str, account: Account, *, usd: float, calls: int) -> None:
        self._database.rows(
            """INSERT INTO spend VALUES (?, ?, ?, ?, ?, ?)
               ON CONFLICT DO UPDATE SET usd = usd + excluded.usd, calls = calls + excluded.calls""",
            (day, account.monitor, account.judge, account.allowance is None, usd, calls),
        )
        if account.allowance:
            self._database.rows(
                "INSERT INTO allowances VALUES (?, ?) ON CONFLICT DO UPDATE SET usd = usd + excluded.usd",
                (account.allowance, usd),
            )


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
