"""Where a caller plugs a cache, a budget, redaction or a deadline into the judge calls made beneath it."""

import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Protocol

from spanjudge.evaluators.result import EvaluationError


class OverBudget(EvaluationError):
    """A meter's refusal. The attempt ends as `Failed(waiting=True)`, with this message.

    A request that can cost no more than `room_usd` would be let through, and one past `limit_usd` never will.
    """

    def __init__(
        self, reason: str = "over budget", *, room_usd: float = -math.inf, limit_usd: float = math.inf
    ) -> None:
        super().__init__(reason, waiting=True)
        self.room_usd, self.limit_usd = room_usd, limit_usd


class ReplyCache(Protocol):
    def key(self, digest: str) -> str:
        """Called once for each question, with the digest of its request. Questions with one key share a reply."""

    def get(self, key: str) -> str | Awaitable[str | None] | None:
        """One that is far away gives something to await."""

    def put(self, key: str, reply: str) -> None:
        """Called with every valid reply that is used, also one that came from `get` or from a shared call."""


async def cached_reply(cache: ReplyCache, key: str) -> str | None:
    found = cache.get(key)
    return found if found is None or isinstance(found, str) else await found


class Meter(Protocol):
    def reserve(self, max_cost_usd: float | None) -> Awaitable[Any]:
        """Awaited right before each HTTP request, for a reservation. None is an unknown price. May raise OverBudget."""

    def settle(self, reservation: Any, cost_usd: float | None, *, billed: bool) -> None:
        """Called once per reservation. Billed with a cost of None: the request may have cost all that was reserved."""


class Outages:
    """The questions of one evaluation that a judge could not take, because it was down or over budget.

    Code that catches such an error and returns a default has judged nothing. An error about the record itself, such as
    a content filter's, is for that code to interpret.
    """

    def __init__(self) -> None:
        self._errors: dict[str, EvaluationError] = {}

    def note(self, question: object, error: EvaluationError | None) -> None:
        if error is not None and error.retryable:
            self._errors[repr(question)] = error
        elif self._errors:  # it may have asked again, or asked another judge
            self._errors.pop(repr(question), None)

    @property
    def error(self) -> EvaluationError | None:
        return max(self._errors.values(), key=lambda error: error.waiting, default=None)


@dataclass(frozen=True)
class Hooks:
    cache: ReplyCache | None = None
    meter: Meter | None = None
    redact: Callable[[str], str] | None = None
    deadline_s: float | None = None
    ended: Callable[[object, EvaluationError | None], None] | None = None  # told of each question, and its error


_default_hooks = Hooks()
_hooks: ContextVar[Hooks] = ContextVar("judge_hooks")


def current_hooks() -> Hooks:
    return _hooks.get(_default_hooks)


def set_default_hooks(hooks: Hooks) -> None:
    """Use these in this process wherever no block has set any, as in a thread that users' code starts."""
    global _default_hooks
    _default_hooks = hooks


def judge_hooks(
    *, cache: ReplyCache | None = None, meter: Meter | None = None, redact: Callable[[str], str] | None = None
) -> AbstractContextManager[None]:
    """Use these for the judge calls made inside the block, and in the tasks that it starts."""
    return _using(replace(current_hooks(), cache=cache, meter=meter, redact=redact))


def noting(outages: Outages) -> AbstractContextManager[None]:
    """Note there how each judge call inside the block ends."""
    return _using(replace(current_hooks(), ended=outages.note))


def call_deadline(seconds: float) -> AbstractContextManager[None]:
    """Give each judge call inside the block this deadline, in place of the judge's own."""
    return _using(replace(current_hooks(), deadline_s=seconds))


@contextmanager
def _using(hooks: Hooks) -> Iterator[None]:
    token = _hooks.set(hooks)
    try:
        yield
    finally:
        _hooks.reset(token)
