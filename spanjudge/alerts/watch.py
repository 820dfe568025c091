"""Watches one alert on one evaluator: one message when it fires and one when it clears, each sent until it is taken."""

import asyncio
import logging
import uuid
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

from spanjudge.alerts.formats import body, format_for
from spanjudge.alerts.history import RecentResults, bucket
from spanjudge.alerts.messages import AlertMessage, TopFinding, headline
from spanjudge.alerts.posting import Undelivered, post
from spanjudge.alerts.rules import Aim, AlertState, check_baseline, check_threshold
from spanjudge.alerts.spec import AlertSpec
from spanjudge.alerts.states import Memory, recall, remember
from spanjudge.analysis.ledger import lag_s
from spanjudge.analysis.outside import stand_ins
from spanjudge.errors import SpanjudgeError
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.state import State
from spanjudge.scheduler.timer import Timer
from spanjudge.storage.reader import Reader
from spanjudge.storage.sampling import Window

HISTORY_S = 86_400
MAX_UNSENT = 20
GIVE_UP_AFTER = 300  # failures, which take about a day

log = logging.getLogger(__name__)


class Watch:
    def __init__(self, reader: Reader, state: State, name: str, spec: AlertSpec, evaluator: MonitorEvaluator) -> None:
        self._state, self._name, self._spec, self._evaluator = state, name, spec, evaluator
        self._reader, self._clock = reader, state.folder.inbox.clock
        self._length_s = spec.baseline or HISTORY_S + (spec.no_data or 0)
        self._direction: Aim | None = None
        if spec.rule == "error_rate":
            self._direction = "minimize"
        elif (direction := spec.direction or evaluator.info.direction) in ("maximize", "minimize"):
            self._direction = "maximize" if direction == "maximize" else "minimize"
        self._next_send, self._busy = Timer(self._clock), asyncio.Lock()
        self._memory = recall(state, name, evaluator)
        self._watch(self._as_stored())

    async def look(self) -> None:
        """Check the rule, and send what that or an earlier look has to say."""
        async with self._busy:
            await asyncio.to_thread(self._look)
        await self.deliver()

    async def deliver(self) -> None:
        """Send what is waiting, unless the webhook failed a moment ago."""
        async with self._busy:
            while self._memory.unsent and not self._next_send.running:
                await self._send(self._memory)

    def _as_stored(self) -> MonitorEvaluator:
        """The scope and version of annotations from outside are known only from those that have come."""
        evaluator = self._evaluator
        return next(iter(stand_ins(self._reader, evaluator.name)), evaluator) if evaluator.is_outside else evaluator

    def _watch(self, evaluator: MonitorEvaluator) -> None:
        self._evaluator, of_errors = evaluator, self._spec.rule == "error_rate"
        self._history = RecentResults(
            self._reader, self._state, evaluator, length_s=self._length_s, of_errors=of_errors
        )
        self._adopt_rule()

    def _adopt_rule(self) -> None:
        """What was learned under another rule says nothing about this one. Nor does another version's baseline."""
        spec, memory = self._spec, self._memory
        watching = repr((spec.rule, spec.limit, self._direction, spec.baseline and self._evaluator.version))
        if memory.watching != watching:
            if memory.state.firing:
                self._queue(self._message(AlertState(), "the alert or its evaluator was changed", None, None))
            memory.watching, memory.state = watching, AlertState(since=self._clock() if spec.no_data else 0)
        memory.problem = None
        try:
            spec.url()
        except Undelivered as error:
            memory.problem = str(error)
        if spec.rule in ("threshold", "baseline") and not self._direction:
            memory.problem = f"{self._evaluator.name} is neutral: give the alert `direction: maximize` or `minimize`"
        if memory.problem:
            log.warning("alert %s: %s", self._name, memory.problem)
        self._save()

    def _look(self) -> None:
        if (stored := self._as_stored()) != self._evaluator:
            self._watch(stored)
        if self._memory.state.since > (now_s := self._clock()):  # set while the clock was ahead
            self._memory.state = replace(self._memory.state, since=now_s if self._spec.no_data else bucket(now_s))
            self._save()
        check = {"no_data": self._check_silence, "lag": self._check_lag}.get(self._spec.rule, self._check_scores)
        if change := check(self._memory.state):
            self._memory.state, message = change
            self._queue(message)
            self._save()

    def _check_silence(self, state: AlertState) -> tuple[AlertState, AlertMessage] | None:
        """`since` is when the watch began, or the time of the last score before a change of state."""
        now, limit_s, scored_s = self._clock(), self._spec.limit, self._history.last_scored_s()
        if state.firing:
            if scored_s <= state.since:
                return None
            after = AlertState(False, scored_s)
            return after, self._message(after, "scores are coming again", None, limit_s)
        silent_s = now - max(scored_s, state.since)
        if silent_s <= limit_s or self._state.paused.get(self._evaluator.monitor):
            return None
        after = AlertState(True, max(scored_s, state.since))
        return after, self._message(after, f"no score for {_spoken(silent_s)}{self._held()}", silent_s, limit_s)

    def _check_lag(self, state: AlertState) -> tuple[AlertState, AlertMessage] | None:
        lag, limit_s = lag_s(self._reader, self._state, self._evaluator), self._spec.limit
        after = replace(state, firing=lag > (limit_s / 2 if state.firing else limit_s))  # so that it does not flap
        if after == state:
            return None
        cleared = "the monitor was paused" if self._state.paused.get(self._evaluator.monitor) else "it has caught up"
        summary = f"work has waited {_spoken(lag)}{self._held()}" if after.firing else cleared
        return after, self._message(after, summary, lag, limit_s)

    def _check_scores(self, state: AlertState) -> tuple[AlertState, AlertMessage] | None:
        if not (direction := self._direction):
            return None
        spec, buckets = self._spec, self._history.buckets()
        if spec.baseline:
            after = check_baseline(state, buckets, direction=direction)
        else:
            after = check_threshold(state, buckets, threshold=spec.limit, direction=direction)
        self._note_absence(not buckets)
        if after == state:
            return None
        measure = "error rate" if spec.rule == "error_rate" else "mean"
        against = f"a {'baseline' if spec.baseline else 'threshold'} of {after.expected:.3g}"
        summary = f"the {measure} is {after.mean:.3g} over {after.n:,} results, against {against}"
        message = self._message(after, summary, after.mean, after.expected)
        message.n = after.n
        if after.firing:
            since_s, worse = int(after.since), 1 if direction == "minimize" else -1
            message.examples = self._history.examples(since_s, worse=worse)
            message.moved = self._history.movers(since_s, expected=after.expected, worse=worse)
            message.finding = None if spec.rule == "error_rate" else self._cause(direction)
        return after, message

    def _note_absence(self, is_absent: bool) -> None:
        """Nothing else would show that an annotation's name is misspelt, or that its labels give no score."""
        memory, absent = self._memory, f"no annotation named {self._evaluator.name!r} has had a score lately"
        wanted = absent if is_absent and self._evaluator.is_outside else None
        if memory.problem in (None, absent) and memory.problem != wanted:
            memory.problem = wanted
            self._save()

    def _cause(self, direction: Aim) -> TopFinding | None:
        from spanjudge.analysis.explain import explain  # and with it scipy

        evaluator = replace(self._evaluator, info=replace(self._evaluator.info, direction=direction))
        window = Window(since_us=int((self._clock() - self._length_s) * 1e6))
        with suppress(SpanjudgeError):  # such as too few results; the alert matters more
            for top in explain(self._reader, self._state, evaluator, window=window).findings:
                return TopFinding(top.discreet_summary, top.where if top.is_discreet else None, top.kind, top.share)
        return None

    def _held(self) -> str:
        """A judge's own error text stays out of messages, as it may quote a prompt."""
        held = self._state.held.get(self._evaluator.queue_id)
        return "; evaluation is on hold, and `spanjudge status` says why" if held else ""

    def _message(self, state: AlertState, summary: str, value: float | None, expected: float | None) -> AlertMessage:
        return AlertMessage(
            id=uuid.uuid4().hex,
            alert=self._name,
            state="firing" if state.firing else "cleared",
            rule=self._spec.rule,
            monitor=self._evaluator.monitor,
            evaluator=self._evaluator.name,
            version=self._evaluator.version,
            time=datetime.fromtimestamp(self._clock(), UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            summary=summary,
            value=value,
            expected=expected,
        )

    def _queue(self, message: AlertMessage) -> None:
        log.warning("alert %s", headline(message))
        self._memory.last, self._memory.unsent = message, [*self._memory.unsent, message][-MAX_UNSENT:]

    async def _send(self, memory: Memory) -> None:
        self._save()  # takes in any erasure; and after a failed save, a restart would announce this change anew
        try:
            if url := self._spec.url():
                content = body(memory.unsent[0], self._spec.format or format_for(url), self._spec.routing_key())
                await post(url, content, {"Content-Type": "application/json"})
        except Undelivered as error:
            memory.failures, memory.problem = memory.failures + 1, f"the webhook was not delivered: {error}"
            self._next_send.start(error.pause_s(memory.failures))
            log.warning("alert %s: %s", self._name, memory.problem)
        else:
            memory.failures, memory.problem = 0, None
        if memory.failures in (0, GIVE_UP_AFTER):
            memory.unsent, memory.failures = memory.unsent[1:], 0
        self._save()

    def _save(self) -> None:
        remember(self._state, self._name, self._evaluator, self._memory)


def _spoken(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7_200 else f"{seconds / 3_600:.0f} h"
