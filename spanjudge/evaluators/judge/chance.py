"""Tells the 429s that come by chance, at any rate, from those of a rate limit."""

import math

ROUNDS_UNTIL_TRIAL = 4
QUIET_S, QUIET_SUCCESSES = 4, 40
MAX_EXCUSES, EXCUSES_PER_REQUEST = 8, 0.25
VERDICT_LASTS_S = 120


class ChanceRefusals:
    """Slowing down to a real limit brings a quiet spell. After some rounds without one, 429s are excused on trial.

    Requests earn the excuses, which run out when more than a quarter of them are refused. If that happens
    before the rate has doubled, the limit was real after all. A quiet spell also ends the trial.
    """

    def __init__(self) -> None:
        self._rounds = self._successes = 0
        self._quiet_from = self._real_until = -math.inf
        self._excuses = 0.0
        self._pace_before: float | None = None  # None unless on trial

    def sent(self) -> None:
        # Not on success: a 429 comes back sooner, so while the rate climbs the successes lag far behind.
        self._excuses = min(MAX_EXCUSES, self._excuses + EXCUSES_PER_REQUEST)

    def succeeded(self) -> None:
        self._successes += 1

    def begins_trial(self, now: float, pace: float) -> bool:
        """Note a 429, and say whether the pace that earlier ones set is to be dropped."""
        if now - self._quiet_from > QUIET_S and self._successes > QUIET_SUCCESSES:
            self._rounds, self._pace_before = 0, None
        self._rounds += self._successes > 0  # Nothing but refusals is no matter of chance.
        self._quiet_from, self._successes = now, 0
        if self._pace_before is not None or self._rounds < ROUNDS_UNTIL_TRIAL or self.is_ruled_out(now):
            return False
        self._pace_before, self._excuses = pace, MAX_EXCUSES
        return True

    def excuse(self) -> bool:
        """Spend an excuse on a 429, if there is one."""
        if self._pace_before is None or self._excuses < 1:
            return False
        self._excuses -= 1
        return True

    def held_back(self, until: float, rate: float) -> None:
        """Note the wait after a 429 that was not excused, and the rate that led to it."""
        self._quiet_from, self._excuses = until, MAX_EXCUSES
        if self._pace_before is not None and rate < 2 * self._pace_before:
            self._pace_before, self._real_until = None, until + VERDICT_LASTS_S

    def is_ruled_out(self, now: float) -> bool:
        return now < self._real_until
