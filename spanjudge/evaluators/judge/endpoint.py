"""Getting one request answered: the limiter, the meter, retries, the deadline, and pausing a judge that cannot work."""

import asyncio
import random
import time
from dataclasses import dataclass, field
from typing import Any

from spanjudge.evaluators.judge.faults import Cause, Fault
from spanjudge.evaluators.judge.hooks import current_hooks
from spanjudge.evaluators.judge.limiter import Limiter
from spanjudge.evaluators.judge.settings import PROVIDERS, JudgeSpec
from spanjudge.evaluators.result import EvaluationError

MAX_TRIES = 3
MAX_REFUSALS = 8
MAX_RETRY_AFTER_S = 120
FAILURES_UNTIL_DOWN = 5
FIRST_COOL_DOWN_S, MAX_COOL_DOWN_S = 2, 60

_NEEDS_A_PERSON = (Cause.SETUP, Cause.KEY, Cause.QUOTA, Cause.NOT_FOUND)
_PASSING = (Cause.UNREACHABLE, Cause.SERVER, Cause.TIMEOUT)


@dataclass
class Call:
    """The size of one evaluation's request, and what it has used over all its tries."""

    expected_tokens: int
    max_cost_usd: float | None
    left_s: float
    rest_s: float = 0  # after a 429 that holds back no other call
    usage: dict[str, Any] = field(default_factory=dict)

    def add(self, **amounts: float | None) -> None:
        for name, amount in amounts.items():
            if amount is not None:
                self.usage[name] = self.usage.get(name, 0) + amount


class Endpoint:
    def __init__(self, spec: JudgeSpec, name: str, api_key: str | None) -> None:
        self._spec, self._name, self._api_key = spec, name, api_key
        self._limiter = Limiter(spec.limits, slow_s=spec.timeout_s / 2)
        self._has_connected = False
        self.paused: str | None = None
        self._probe_at, self._cool_down_s, self._is_probing = 0.0, FIRST_COOL_DOWN_S, False
        self._failures = 0

    def cost_usd(self, prompt_tokens: int, completion_tokens: int, cached_tokens: int = 0) -> float | None:
        spec = self._spec
        if spec.price:
            return (prompt_tokens * spec.price.input + completion_tokens * spec.price.output) / 1e6
        if PROVIDERS[spec.provider].is_local:
            return 0.0
        from spanjudge.prices import cost_usd

        return cost_usd(spec.model, spec.provider, prompt_tokens, completion_tokens, cached_tokens=cached_tokens)

    async def send(self, path: str, body: dict[str, Any], call: Call) -> dict[str, Any]:
        """The reply, or a Fault that is this request's own, or an EvaluationError that is worth a later attempt."""
        if is_probe := bool(self.paused):
            if self._is_probing or time.monotonic() < self._probe_at:
                raise self._waiting()
            self._is_probing = True
        try:
            async with self._limiter:
                reply = await self._send_with_retries(path, body, call, is_probe=is_probe)
        except Fault as fault:
            if fault.cause in (*_NEEDS_A_PERSON, *_PASSING, Cause.RATE_LIMIT):
                raise self._gave_up(fault, is_probe=is_probe) from None
            self._answered(is_probe=is_probe)
            raise
        finally:
            if is_probe:
                self._is_probing = False
        self._answered(is_probe=is_probe)
        return reply

    async def aclose(self) -> None:
        if self._has_connected:
            from spanjudge.evaluators.judge import transport

            await transport.close_clients(self)

    async def _send_with_retries(
        self, path: str, body: dict[str, Any], call: Call, *, is_probe: bool
    ) -> dict[str, Any]:
        # The slot is kept throughout, so a retry goes ahead of the queue and a struggling server gets less work.
        tries = refusals = 0
        while True:
            if not self.paused or is_probe:
                await self._limiter.turn(call.expected_tokens)
            if self.paused and not is_probe:
                raise self._waiting()
            try:
                return await self._send_once(path, body, call)
            except Fault as fault:
                if is_probe or (fault.retry_after_s or 0) > MAX_RETRY_AFTER_S:
                    raise
                if fault.cause is Cause.RATE_LIMIT:
                    refusals += 1
                    if self._limiter.refusals >= MAX_REFUSALS or refusals >= 4 * MAX_REFUSALS:
                        raise
                    await asyncio.sleep(call.rest_s)
                    continue
                tries += 1
                backoff_s = fault.retry_after_s or 0.25 * 2**tries * random.uniform(0.5, 1)
                call.left_s -= backoff_s
                if fault.cause not in _PASSING or tries == MAX_TRIES or call.left_s <= 0:
                    raise
                await asyncio.sleep(backoff_s)

    async def _send_once(self, path: str, body: dict[str, Any], call: Call) -> dict[str, Any]:
        from spanjudge.evaluators.judge import transport  # Importing `openai` takes half a second.

        client = await transport.client_for(self, self._spec, self._api_key)
        self._has_connected = True
        meter = current_hooks().meter
        reservation = await meter.reserve(call.max_cost_usd) if meter else None
        cost_usd, billed, sent_at = None, True, time.monotonic()
        try:
            reply = await transport.post(client, path, body, timeout_s=call.left_s)
            prompt_tokens, completion_tokens, cached_tokens = token_counts(reply)
            if prompt_tokens is not None:
                cost_usd = self.cost_usd(prompt_tokens, completion_tokens, cached_tokens)
                call.add(prompt_tokens=prompt_tokens, completion_tokens=completion_tokens, cost_usd=cost_usd)
            unforeseen = (prompt_tokens or 0) + completion_tokens - call.expected_tokens
            self._limiter.succeeded(time.monotonic() - sent_at, unforeseen_tokens=unforeseen)
            return reply
        except Fault as fault:
            # Providers charge for no error status. They may for a request whose reply we did not get or cannot read.
            billed = fault.status in (None, 200) and fault.cause in (Cause.SERVER, Cause.TIMEOUT)
            if fault.cause is Cause.RATE_LIMIT:
                call.rest_s = self._limiter.refused(sent_at, fault.retry_after_s)
            elif fault.cause is Cause.TIMEOUT or fault.status in (503, 529):
                self._limiter.overloaded(sent_at)
            raise
        finally:
            elapsed_s = time.monotonic() - sent_at
            call.left_s -= elapsed_s
            call.add(latency_ms=elapsed_s * 1_000)
            if meter:
                meter.settle(reservation, cost_usd, billed=billed)

    def _answered(self, *, is_probe: bool) -> None:
        self._failures = 0
        if is_probe:
            self.paused, self._cool_down_s = None, FIRST_COOL_DOWN_S

    def _gave_up(self, fault: Fault, *, is_probe: bool) -> EvaluationError:
        self._failures += 1
        # One prompt can crash or stall a server, so these count against the record, and pause only in a row.
        may_be_the_prompt = fault.cause in (Cause.SERVER, Cause.TIMEOUT) and fault.status not in (502, 503, 529)
        is_down = fault.cause not in (Cause.SERVER, Cause.TIMEOUT) or self._failures >= FAILURES_UNTIL_DOWN
        if is_probe or (is_down and not self.paused):
            hint = f" (check {self._spec.key_variable})" if fault.cause is Cause.KEY and not self._api_key else ""
            self.paused = f"{fault}{hint}"
            self._probe_at = time.monotonic() + max(self._cool_down_s, min(fault.retry_after_s or 0, 3_600))
            self._cool_down_s = min(MAX_COOL_DOWN_S, self._cool_down_s * 2)
        error = (
            self._waiting() if self.paused and not may_be_the_prompt else EvaluationError(str(fault), retryable=True)
        )
        error.metadata = {"reply": fault.reply}
        return error

    def _waiting(self) -> EvaluationError:
        return EvaluationError(f"judge {self._name!r} is paused: {self.paused}", waiting=True)


def token_counts(reply: dict[str, Any]) -> tuple[int | None, int, int]:
    """Prompt, completion and cached tokens, as far as a reply states them."""

    def count(counts: Any, name: str) -> int | None:
        value = counts.get(name) if isinstance(counts, dict) else None
        return value if isinstance(value, int) and 0 <= value < 2**40 else None

    usage = reply.get("usage")
    prompt = count(usage, "prompt_tokens")
    # Gemini bills its thinking, and shows it only in the total.
    completion = max(count(usage, "completion_tokens") or 0, (count(usage, "total_tokens") or 0) - (prompt or 0))
    details = usage.get("prompt_tokens_details") if isinstance(usage, dict) else None
    return prompt, completion, min(count(details, "cached_tokens") or 0, prompt or 0)
