"""The geometry of charts over time, in percent of the plot, so that they stretch without a script."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime

MAX_PERIODS = 48
MIN_PERIODS = 12
MARK_CHARS, MARK_WIDTH = 10, 17  # a release's label, and the percent of a plot that it needs
_WIDTHS_S = (60, 300, 900, 1_800, 3_600, 10_800, 21_600, 43_200, 86_400, 604_800)

Values = Mapping[int, float]  # by the start of their period


@dataclass(frozen=True)
class Periods:
    start_s: int
    width_s: int
    count: int
    releases: tuple[tuple[int, str], ...] = ()  # when each began, in order

    @classmethod
    def covering(cls, first_s: int, last_s: int) -> "Periods":
        least_s = (last_s - first_s) / (MAX_PERIODS - 1)
        width_s = next((each for each in _WIDTHS_S if each >= least_s), math.ceil(least_s / 86_400) * 86_400)
        count = max(last_s // width_s - first_s // width_s + 1, MIN_PERIODS)
        return cls((last_s // width_s - count + 1) * width_s, width_s, count)

    @property
    def starts(self) -> range:
        return range(self.start_s, self.start_s + self.count * self.width_s, self.width_s)

    def x(self, at_s: int) -> float:
        """The middle of a period."""
        return round(((at_s - self.start_s) / self.width_s + 0.5) / self.count * 100, 2)

    def ticks(self) -> list[tuple[float, str]]:
        per_day = max(86_400 // self.width_s, 1)
        several_days = self.count > 2 * per_day
        unit = per_day if several_days else 1
        every = math.ceil(self.count / 6 / unit) * unit
        form = "%b %Y" if self.width_s * self.count > 300 * 86_400 else "%b %d" if several_days else "%H:%M"
        marked = (at_s for at_s in self.starts if at_s // self.width_s % every == 0)
        return [(self.x(at_s), _utc(at_s).strftime(form)) for at_s in marked]

    def marks(self) -> list[tuple[float, str]]:
        """A line for the last release of each period. Of two labels that would overlap, the later one shows."""
        last = {at_s // self.width_s: (at_s, name) for at_s, name in self.releases if self._began_in(at_s) is not None}
        marks, taken = [], math.inf
        for at_s, name in reversed(last.values()):
            x = self.x(at_s - self.width_s // 2)
            fits = x + MARK_WIDTH <= taken
            marks.append((x, (name if len(name) <= MARK_CHARS else f"{name[: MARK_CHARS - 1]}…") if fits else ""))
            taken = x if fits else taken
        return marks

    def events(self, at_s: int) -> list[str]:
        return [f"Release {name[:60]} began" for began_s, name in self.releases if self._began_in(began_s) == at_s][-3:]

    def _began_in(self, at_s: int) -> int | None:
        start_s = at_s // self.width_s * self.width_s
        return start_s if start_s in self.starts else None

    def label(self, at_s: int) -> str:
        end = _utc(at_s + self.width_s)
        if self.width_s >= 86_400:
            return f"{_utc(at_s):%b %d, %Y}" + (f" to {end:%b %d}" if self.width_s > 86_400 else "")
        return f"{_utc(at_s):%b %d, %H:%M} to {end:%H:%M} UTC"

    def bounds(self, at_s: int) -> dict[str, str]:
        """A period as the `since` and `until` of a link."""
        return {"since": f"{_utc(at_s):%Y-%m-%dT%H:%M}", "until": f"{_utc(at_s + self.width_s):%Y-%m-%dT%H:%M}"}


@dataclass
class Chart:
    """Marks are added by kind. `style` is a class of the stylesheet."""

    periods: Periods
    low: float
    high: float
    show: Callable[[float], str]
    bars: list[tuple[str, float, float]] = field(default_factory=list)  # style, middle, top
    paths: list[tuple[str, str]] = field(default_factory=list)
    dots: list[tuple[str, float, float]] = field(default_factory=list)
    links: list[tuple[float, str, str]] = field(default_factory=list)  # middle, address, tooltip
    legend: list[tuple[str, str]] = field(default_factory=list)  # style, words

    @classmethod
    def fitting(cls, periods: Periods, values: Iterable[float], show: Callable[[float], str]) -> "Chart":
        """With an axis from zero that holds the values, and whose ends and middle are round numbers."""
        values = [0, *values]
        return cls(periods, -_round_up(-min(values)), _round_up(max(values)) or 1, show)

    @property
    def period_width(self) -> float:
        return 100 / self.periods.count

    def y(self, value: float) -> float:
        return round(min(max((self.high - value) / (self.high - self.low), 0), 1) * 100, 2)

    def levels(self) -> list[tuple[float, str]]:
        return [(self.y(value), self.show(value)) for value in (self.low, (self.low + self.high) / 2, self.high)]

    def add_bars(self, style: str, values: Values) -> None:
        self.bars += [(style, x, min(y, 99)) for x, y in self._points({at: v for at, v in values.items() if v})]

    def add_line(self, style: str, values: Values) -> None:
        points = self._points(values)
        self.paths.append((f"line {style}", _path(points)))
        self.dots += [(style, x, y) for x, y in points]

    def add_band(self, style: str, lows: Values, highs: Values) -> None:
        upper, lower = self._points(highs), self._points(lows)
        if len(upper) == 1:  # a lone period's interval needs some width to be seen
            sides = (-self.period_width / 3, self.period_width / 3)
            upper, lower = ([(x + side, y) for side in sides] for x, y in (upper[0], lower[0]))
        self.paths.append((f"band {style}", _path([*upper, *reversed(lower)])))

    def link(self, at_s: int, address: str, *lines: str) -> None:
        if at_s in self.periods.starts:
            tip = "\n".join([self.periods.label(at_s), *lines, *self.periods.events(at_s)])
            self.links.append((self.periods.x(at_s), address, tip))

    def _points(self, values: Values) -> list[tuple[float, float]]:
        return [(self.periods.x(at_s), self.y(values[at_s])) for at_s in self.periods.starts if at_s in values]


def _path(points: list[tuple[float, float]]) -> str:
    return "".join(f"{'L' if index else 'M'}{x:g} {y:g}" for index, (x, y) in enumerate(points))


def _round_up(value: float) -> float:
    if not 1e-300 < value < 1e300:
        return 0
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in (1, 2, 3, 4, 6, 8, 10, 20) if step * power >= value)


def _utc(at_s: int) -> datetime:
    return datetime.fromtimestamp(at_s, UTC)
