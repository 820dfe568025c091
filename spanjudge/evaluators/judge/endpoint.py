"""Getting a record's request answered: the limiter, the meter, retries, the deadline, and what a failure leads to."""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from spanjudge.evaluators.draining import paid_call
from spanjudge.evaluators.judge.completions import CHAT_PATH, TokenCounts, require_completion, token_counts
from spanjudge.evaluators.judge.faults import TRANSIENT, Cause, Fault
from spanjudge.evaluators.judge.health import JudgeHealth
from spanjudge.evaluators.judge.hooks import current_hooks
from spanjudge.evaluators.judge.limiter import Limiter
from spanjudge.evaluators.judge.prompts import max_tokens_in
from spanjudge.evaluators.judge.settings import PROVIDERS, JudgeSpec

Result = TypeVar("Result")

MAX_TRIES = 3
MAX_REFUSALS = 8
MAX_RETRY_AFTER_S = 120
TEST_TIMEOUT_S = 30


@dataclass
class JudgeCall:
    """The size of one evaluation's request, and what it has used over all its tries."""

    expected_tokens: int
    timeout_s: float
    used_s: float = 0
    rest_s: float = 0  # after a 429 that holds back no other call
    is_probe: bool = False
    usage: dict[str, Any] = field(default_factory=dict)

    def add(self, **amounts: float | None) -> None:
        for name, amount in amounts.items():
            if amount is not None:
                self.usage[name] = self.usage.get(name, 0) + amount


class Endpoint:
    def __init__(self, spec: JudgeSpec, name: str, api_key: str | None) -> None:
        self._spec, self._api_key = spec, api_key
        self._limiter = Limiter(spec.limits, slow_s=spec.timeout_s / 2)
        advice = f"check {spec.key_variable}" if spec.key_variable else spec.key_advice()
        self.health = JudgeHealth(name, key_hint="" if api_key else f" ({advice})")
        self._has_connected = False
        self._added_tokens = 0  # the most that the server has put into a prompt, such as a gateway's own instructions

    def cost_usd(self, prompt_tokens: int, completion_tokens: int) -> float | None:
        return self._cost_usd(TokenCounts(prompt_tokens, completion_tokens))

    def max_prompt_tokens(self, body: dict[str, Any]) -> int:
        return max_tokens_in(body) + self._added_tokens

    async def run(
        self, call: JudgeCall, request: Callable[[], Awaitable[Result]], test: Callable[[JudgeCall], Awaitable[object]]
    ) -> Result:
        """Run a record's `request`. `test` makes one that holds no record, to find out whether the judge works.

        Raises a Fault that is the record's own, or an EvaluationError that is worth a later attempt.
        """
        async with self.health.admitted() as call.is_probe:
            try:
                return await self._in_slot(request)
            except Fault as fault:
                if fault.is_about_the_record:
                    raise
                first = fault
            await self._require_working(first, call, test)
            if first.cause in (*TRANSIENT, Cause.RATE_LIMIT, Cause.QUOTA):
                raise first.retryable()
            # The judge may have been mended in between, so only a second refusal is the record's.
            call.used_s = 0
            try:
                return await self._in_slot(request)
            except Fault as fault:
                if fault.is_about_the_record:
                    raise
                if fault.cause is not first.cause:
                    raise fault.retryable() from None
                raise Fault(Cause.REJECTED, fault.message, fault.reply) from None

    async def send(
        self, path: str, body: dict[str, Any], call: JudgeCall, max_completion_tokens: int
    ) -> dict[str, Any]:
        """The reply to one request, which is retried while its failures look transient. For use inside `run`."""
        try:
            return await self._send_with_retries(path, body, call, max_completion_tokens)
        except Fault as fault:
            fault.hide_echo_of(body)
            raise

    async def aclose(self) -> None:
        if self._has_connected:
            from spanjudge.evaluators.judge import transport

            await transport.close_clients(self)

    def _cost_usd(self, tokens: TokenCounts) -> float | None:
        spec = self._spec
        if spec.price:
            return (tokens.prompt * spec.price.input + tokens.completion * spec.price.output) / 1e6
        if PROVIDERS[spec.provider].is_local:
            return 0.0
        from spanjudge.prices import cost_usd

        return cost_usd(
            spec.model,
            spec.provider,
            tokens.prompt,
            tokens.completion,
            cached_tokens=tokens.cached,
            cache_write_tokens=tokens.cache_write,
            shares={"cache_write_1h": tokens.cache_write_1h},
        )

    async def _send_with_retries(
        self, path: str, body: dict[str, Any], call: JudgeCall, max_completion_tokens: int
    ) -> dict[str, Any]:
        tries = refusals = 0
        while True:
            if not self.health.paused or call.is_probe:
                await self._limiter.turn(call.expected_tokens)
            if self.health.paused and not call.is_probe:
                raise self.health.waiting()
            try:
                async with paid_call():
                    return await self._send_once(path, body, call, max_completion_tokens)
            except Fault as fault:
                if (call.is_probe and self.health.paused) or (fault.retry_after_s or 0) > MAX_RETRY_AFTER_S:
                    raise
                if fault.cause is Cause.RATE_LIMIT:
                    refusals += 1
                    if self._limiter.refusals >= MAX_REFUSALS or refusals >= 4 * MAX_REFUSALS:
                        raise
                    await asyncio.sleep(call.rest_s)
                    continue
                tries += 1
                backoff_s = fault.retry_after_s or 0.25 * 2**tries * random.uniform(0.5, 1)
                if fault.cause not in (*TRANSIENT, Cause.UNREACHABLE) or tries == MAX_TRIES:
                    raise
                call.used_s += backoff_s
                if call.used_s >= call.timeout_s:
                    raise
                await asyncio.sleep(backoff_s)

    async def _in_slot(self, request: Callable[[], Awaitable[Result]]) -> Result:
        # The slot is kept throughout, so a retry goes ahead of the queue and a struggling server gets less work.
        with self.health.under_way():
            async with self._limiter:
                return await request()

    async def _require_working(
        self, fault: Fault, call: JudgeCall, test: Callable[[JudgeCall], Awaitable[object]]
    ) -> None:
        is_shut_out = fault.cause is Cause.RATE_LIMIT and (call.is_probe or self._limiter.refusals >= MAX_REFUSALS)
        if (
            is_shut_out
            or fault.cause in (Cause.SETUP, Cause.UNREACHABLE)
            or (fault.retry_after_s or 0) > MAX_RETRY_AFTER_S
        ):
            raise self.health.pause(fault, is_probe=call.is_probe)

        async def run_test() -> None:
            if fault.cause in (Cause.RATE_LIMIT, Cause.QUOTA):
                raise fault  # A small request may fit in what is left of a quota, so it would show nothing.
            await test(JudgeCall(0, min(call.timeout_s, TEST_TIMEOUT_S), is_probe=call.is_probe, usage=call.usage))

        await self.health.require_working(run_test, is_probe=call.is_probe)

    async def _send_once(
        self, path: str, body: dict[str, Any], call: JudgeCall, max_completion_tokens: int
    ) -> dict[str, Any]:
        from spanjudge.evaluators.judge import transport  # Importing aiohttp takes a while.

        client = await transport.client_for(self, self._spec, self._api_key)
        self._has_connected = True
        meter, reservation, max_prompt_tokens = current_hooks().meter, None, math.inf
        if meter:
            max_prompt_tokens = self.max_prompt_tokens(body)
            reservation = await meter.reserve(self.cost_usd(max_prompt_tokens, max_completion_tokens))
        cost_usd, billed, sent_at = None, True, time.monotonic()
        try:
            reply = await transport.post(client, path, body, timeout_s=call.timeout_s - call.used_s)
            tokens = token_counts(reply)
            if tokens.prompt:
                cost_usd = self._cost_usd(tokens)
                call.add(prompt_tokens=tokens.prompt, completion_tokens=tokens.completion, cost_usd=cost_usd)
            if tokens.prompt > max_prompt_tokens:
                self._added_tokens = max(self._added_tokens, tokens.prompt)
            if path == CHAT_PATH:
                require_completion(reply)
            unforeseen = tokens.prompt + tokens.completion - call.expected_tokens
            self._limiter.succeeded(time.monotonic() - sent_at, unforeseen_tokens=unforeseen)
            self.health.worked(sent_at)
            return reply
        except Fault as fault:
            # Providers charge for no error status. They may for a request whose reply we did not get or cannot read.
            may_be_billed = fault.cause is Cause.TRUNCATED or (fault.status in (None, 200) and fault.cause in TRANSIENT)
            billed = may_be_billed or cost_usd is not None
            if fault.cause is Cause.RATE_LIMIT:
                wait_s = fault.retry_after_s and min(fault.retry_after_s, MAX_RETRY_AFTER_S)
                call.rest_s = self._limiter.refused(sent_at, wait_s)
            elif fault.cause is Cause.TIMEOUT or fault.status in (503, 529):
                self._limiter.overloaded(sent_at)
            raise
        finally:
            elapsed_s = time.monotonic() - sent_at
            call.used_s += elapsed_s
            call.add(latency_ms=elapsed_s * 1_000)
            if meter:
                meter.settle(reservation, cost_usd, billed=billed)
