"""`rate_limit_errors`: users' own functions, slowed down and retried by the limiter that judges use."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

from spanjudge.errors import UsageError
from spanjudge.evaluators.judge.faults import retry_after
from spanjudge.evaluators.judge.limiter import Limiter
from spanjudge.evaluators.judge.settings import Limits

ErrorTypes: TypeAlias = type[Exception] | Sequence[type[Exception]] | None

MAX_ATTEMPTS = 8  # with nothing but refusals, the waits between them add up to a minute
MAX_WAIT_S = 120


def error_types(given: ErrorTypes) -> tuple[type[Exception], ...]:
    types = tuple(given) if isinstance(given, list | tuple | set) else () if given is None else (given,)
    if not all(isinstance(each, type) and issubclass(each, Exception) for each in types):
        raise UsageError(f"rate_limit_errors is an exception class or a list of them, not {given!r:.80}")
    return types


def paced(
    function: Callable[..., Awaitable[Any]], errors: tuple[type[Exception], ...], concurrency: int
) -> Callable[..., Awaitable[Any]]:
    """After one of `errors`, every call of the function waits, and fewer are made at once."""
    limiter = Limiter(Limits(concurrency=min(concurrency, 1_000)), slow_s=math.inf)

    async def call(*args: Any, **kwargs: Any) -> Any:
        async with limiter:
            attempts = 0
            while True:
                attempts += 1
                await limiter.turn(0)
                sent_at = time.monotonic()
                try:
                    value = await function(*args, **kwargs)
                except errors as error:
                    # A limit that waiting has not lifted is a spent quota: calls then get one try, until one works.
                    is_hopeless = limiter.refusals + 1 >= MAX_ATTEMPTS
                    rest_s = limiter.refused(sent_at, 0 if is_hopeless else _asked_wait_s(error))
                    if is_hopeless or attempts == MAX_ATTEMPTS:
                        raise
                    await asyncio.sleep(rest_s)
                else:
                    limiter.succeeded(time.monotonic() - sent_at, unforeseen_tokens=0)
                    return value

    return call


def _asked_wait_s(error: Any) -> float | None:
    """The `Retry-After` of the response that the errors of openai, anthropic, httpx and requests carry."""
    try:
        asked_s = retry_after(error.response.headers)
    except (AttributeError, TypeError):
        return None
    return None if asked_s is None else min(asked_s, MAX_WAIT_S)
