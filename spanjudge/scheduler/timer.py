"""A wait by the folder's clock that a wrong clock cannot stretch."""

from spanjudge.storage.inbox import Clock


class Timer:
    """It runs out after its time, and also when the clock is set back to before it was started."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._started_s, self._seconds = clock, 0.0, 0.0

    def start(self, seconds: float) -> None:
        self._started_s, self._seconds = self._clock(), seconds

    @property
    def running(self) -> bool:
        return 0 <= self._clock() - self._started_s < self._seconds
