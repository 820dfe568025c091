"""Gives the judges that users' code calls in a worker the cache, meter and redaction of the worker's parent.

The request itself leaves from the worker. Only the parent touches the data folder, so this works on other machines too.
"""

import asyncio
import pickle
import socket
import sys
import uuid
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, partial
from typing import Any

from spanjudge.evaluators.judge.hooks import Hooks, Outages, cached_reply, set_default_hooks
from spanjudge.evaluators.result import EvaluationError
from spanjudge.evaluators.runner import failure
from spanjudge.execution import messages
from spanjudge.execution.assess import Assessment

_is_metered = ContextVar("is_metered", default=False)


class ParentHooks:
    """The worker's end: a `ReplyCache` and a `Meter` that ask the parent."""

    def __init__(self, parent: messages.Parent) -> None:
        self._parent, self._has_connected = parent, False
        # The index of the case in hand. A sync evaluator has one at a time, so its own threads get that too.
        self.task_case: ContextVar[int | None] = ContextVar("case")
        self.case: int | None = None
        self._outages: defaultdict[int | None, Outages] = defaultdict(Outages)  # by case

    def install(self) -> None:
        set_default_hooks(Hooks(cache=self, meter=self, redact=partial(self._ask, "redact"), ended=self._ended))
        sys.addaudithook(self._notice_connection)

    def checked(self, assessments: list[Assessment]) -> list[Assessment]:
        """With a failure for each case whose judge could not be asked, whatever the user's code made of that."""
        outages, self._outages = self._outages, defaultdict(Outages)
        for case, assessment in enumerate(assessments) if outages else ():
            if assessment is not None and case in outages and (error := outages[case].error):
                assessments[case] = assessment[0], failure(error)
        return assessments

    def key(self, digest: str) -> str:
        return str(self._ask("key", digest))

    def get(self, key: str) -> str | None:
        reply: str | None = self._ask("get", key)
        return reply

    def put(self, key: str, reply: str) -> None:
        self._ask("put", key, reply)

    async def reserve(self, max_cost_usd: float | None) -> str:
        reservation_id = uuid.uuid4().hex
        granted = self._send("reserve", reservation_id, max_cost_usd)
        try:
            messages.unwrap(await asyncio.wrap_future(granted))
        except asyncio.CancelledError:
            granted.add_done_callback(lambda _: self._send("settle", reservation_id, None, False))
            raise
        _is_metered.set(True)
        return reservation_id

    def settle(self, reservation: str, cost_usd: float | None, *, billed: bool) -> None:
        _is_metered.set(False)
        self._ask("settle", reservation, cost_usd, billed)

    def _ended(self, question: object, error: EvaluationError | None) -> None:
        self._outages[self.task_case.get(self.case)].note(question, error)

    def _notice_connection(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Any other client than ours may cost money too, and nobody can tell how much."""
        if event == "socket.connect" and not (self._has_connected or _is_metered.get()):
            self._has_connected = arguments[0].family in (socket.AF_INET, socket.AF_INET6)
            if self._has_connected:
                self._ask("connected")

    def _ask(self, *question: object) -> Any:
        return messages.unwrap(self._send(*question).result())

    def _send(self, *question: object) -> Future[bytes]:
        return self._parent.ask((self.task_case.get(self.case), *question))


class JudgeCalls:
    """The parent's end, for one call to a worker. `hooks_of` takes the index of one of that call's cases."""

    def __init__(self, hooks_of: Callable[[int], Hooks]) -> None:
        self.has_unmetered = False
        self._hooks_of = cache(hooks_of)
        self._reserved: dict[str, tuple[Hooks, object]] = {}

    async def answer(self, question: bytes) -> bytes:
        try:
            return messages.result(await self._answer(*pickle.loads(question)))
        except Exception as error:
            return messages.failure(error)

    def close(self) -> None:
        """A request whose worker was killed may have cost all that was reserved for it."""
        for reservation_id in list(self._reserved):
            self._settle(reservation_id, None, billed=True)

    async def _answer(self, case: int | None, *question: Any) -> object:
        # Without its case, a reply could not be erased with its trace, so it is not kept.
        hooks = replace(self._hooks_of(0), cache=None) if case is None else self._hooks_of(case)
        match question:
            case "redact", text:
                return hooks.redact(text) if hooks.redact else text
            case "key", digest:
                return hooks.cache.key(digest) if hooks.cache else uuid.uuid4().hex
            case "get", key if hooks.cache:
                return await cached_reply(hooks.cache, key)
            case "put", key, reply if hooks.cache:
                hooks.cache.put(key, reply)
            case "reserve", reservation_id, max_cost_usd if hooks.meter:
                self._reserved[reservation_id] = hooks, await hooks.meter.reserve(max_cost_usd)
            case "settle", reservation_id, cost_usd, billed if reservation_id in self._reserved:
                self._settle(reservation_id, cost_usd, billed=billed)
            case ("connected",):
                self.has_unmetered = True
        return None

    def _settle(self, reservation_id: str, cost_usd: float | None, *, billed: bool) -> None:
        hooks, reservation = self._reserved.pop(reservation_id)
        if hooks.meter:
            hooks.meter.settle(reservation, cost_usd, billed=billed)
