"""Where a caller plugs a cache, a budget or a deadline into the judge calls made beneath it."""

from collections.abc import Awaitable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Protocol

from spanjudge.evaluators.result import EvaluationError


class OverBudget(EvaluationError):
    """A meter's refusal. The attempt ends as `Failed(waiting=True)`, with this message."""

    def __init__(self, reason: str = "over budget") -> None:
        super().__init__(reason, waiting=True)


class ReplyCache(Protocol):
    def get(self, key: str) -> str | None: ...

    def put(self, key: str, reply: str) -> None:
        """Called with every valid reply that is used, also one that came from `get` or from a shared call."""


class Meter(Protocol):
    def reserve(self, max_cost_usd: float | None) -> Awaitable[Any]:
        """Awaited right before each HTTP request, for a reservation. None is an unknown price. May raise OverBudget."""

    def settle(self, reservation: Any, cost_usd: float | None, *, billed: bool) -> None:
        """Called once per reservation. Billed with a cost of None: the request may have cost all that was reserved."""


@dataclass(frozen=True)
class Hooks:
    cache: ReplyCache | None = None
    meter: Meter | None = None
    deadline_s: float | None = None


_NO_HOOKS = Hooks()
_hooks = ContextVar("judge_hooks", default=_NO_HOOKS)


def current_hooks() -> Hooks:
    return _hooks.get()


def judge_hooks(*, cache: ReplyCache | None = None, meter: Meter | None = None) -> AbstractContextManager[None]:
    """Use this cache and meter for the judge calls made inside the block, and in the tasks that it starts."""
    return _using(replace(_hooks.get(), cache=cache, meter=meter))


def call_deadline(seconds: float) -> AbstractContextManager[None]:
    """Give each judge call inside the block this deadline, in place of the judge's own."""
    return _using(replace(_hooks.get(), deadline_s=seconds))


@contextmanager
def _using(hooks: Hooks) -> Iterator[None]:
    token = _hooks.set(hooks)
    try:
        yield
    finally:
        _hooks.reset(token)
