"""Finds the request that a server takes: its way to ask for JSON, the settings that it knows, and the reply's bound."""

from dataclasses import dataclass
from typing import Any

from spanjudge.evaluators.judge.completions import CHAT_PATH, completed_text, token_counts
from spanjudge.evaluators.judge.endpoint import Endpoint, JudgeCall
from spanjudge.evaluators.judge.faults import Cause, Fault
from spanjudge.evaluators.judge.hooks import OverBudget
from spanjudge.evaluators.judge.prompts import Messages
from spanjudge.evaluators.judge.replies import JUDGE_MARK, ReplyFormat, is_strict
from spanjudge.evaluators.judge.reply_bound import NAMES, ReplyBound, ReplyBounds

_MODES = ("json_schema", "json_object", "text")
_TEST_MESSAGES = [{"role": "system", "content": JUDGE_MARK}, {"role": "user", "content": "Reply with the word OK."}]


@dataclass
class _Request:
    messages: Messages
    settings: dict[str, Any]
    bound: ReplyBound


class Negotiator:
    """A request is changed for itself alone. The judge keeps a change only once the server has accepted it."""

    def __init__(self, endpoint: Endpoint, settings: dict[str, Any]) -> None:
        self._endpoint, self.bounds = endpoint, ReplyBounds(settings)
        self._settings = {name: value for name, value in settings.items() if name not in NAMES}
        self._mode, self._mode_has_worked = 0, False

    async def complete(self, messages: Messages, form: ReplyFormat, call: JudgeCall) -> tuple[str, Any]:
        """Step down through the modes until one gives a valid answer, and start there from then on."""
        request, mode, invalid = self._request(messages), self._mode, None
        while True:
            try:
                text = await self._text(request, _response_format(_MODES[mode], form), call)
                try:
                    value = form.read(text)
                except ValueError as problem:
                    raise Fault(Cause.INVALID, str(problem), text) from None
            except Fault as fault:
                invalid = invalid or (fault if fault.cause is Cause.INVALID else None)
                if mode == len(_MODES) - 1 or not self._may_be_the_mode(fault, mode):
                    # An outage in a later mode must not make the first mode's reply final.
                    raise (invalid if invalid and fault.cause in (Cause.INVALID, Cause.REJECTED) else fault) from None
                mode += 1
                continue
            if not self._mode_has_worked:
                self._mode, self._mode_has_worked = mode, True
            return text, value

    async def test(self, call: JudgeCall) -> None:
        """Send a request that holds no record. Any reply will do."""
        request = self._request(_TEST_MESSAGES)
        try:
            await self._send(request, {}, call)
        except Fault as fault:
            # A server may refuse the bound's name without saying so.
            if fault.cause is not Cause.REJECTED or not request.bound.rename(may_drop=False):
                raise
            try:
                await self._send(request, {}, call)
            except Fault:
                raise fault from None

    def _request(self, messages: Messages) -> _Request:
        prompt_hash = hash(tuple(message["content"] for message in messages))
        return _Request(messages, dict(self._settings), ReplyBound(self.bounds, prompt_hash))

    def _may_be_the_mode(self, fault: Fault, mode: int) -> bool:
        """A refusal costs nothing, so it is always worth the next mode. An invalid reply was paid for."""
        is_trusted = self._mode_has_worked and mode >= self._mode
        return fault.cause is Cause.REJECTED or (fault.cause is Cause.INVALID and not is_trusted)

    async def _text(self, request: _Request, response_format: dict[str, Any], call: JudgeCall) -> str:
        while True:
            used_s = call.used_s
            try:
                reply = await self._send(request, response_format, call)
                text = completed_text(reply, request.messages)
            except Fault as fault:
                if fault.cause is not Cause.TRUNCATED:
                    raise
                if not request.bound.widen():
                    raise Fault(fault.cause, f"{fault.message}: {request.bound.advice()}", fault.reply) from None
                call.used_s = used_s  # The cut was our doing, so it takes nothing from the user's timeout.
                continue
            request.bound.completed(token_counts(reply).completion)
            return text

    async def _send(self, request: _Request, response_format: dict[str, Any], call: JudgeCall) -> dict[str, Any]:
        bound = request.bound
        while True:
            body = {**request.settings, **bound.setting, "messages": request.messages, **response_format}
            try:
                reply = await self._endpoint.send(CHAT_PATH, body, call, bound.max_tokens)
            except OverBudget as refusal:
                self._fit_budget(bound, body, refusal)
            except Fault as fault:
                optional = request.settings.keys() - {"model"}
                named = fault.first_named([*optional, "max_tokens", *response_format])
                if fault.cause is Cause.REJECTED and named in optional:
                    del request.settings[named]
                elif not bound.adapt(fault, is_named=named == "max_tokens"):
                    raise
            else:
                self._settings = {name: value for name, value in self._settings.items() if name in request.settings}
                bound.answered(token_counts(reply).completion)
                return reply

    def _fit_budget(self, bound: ReplyBound, body: dict[str, Any], refusal: OverBudget) -> None:
        """Narrow the bound to what is left of the budget, or raise."""
        prompt_tokens = self._endpoint.max_prompt_tokens(body)

        def cost_usd(tokens: int) -> float:
            return self._endpoint.cost_usd(prompt_tokens, tokens) or 0

        if bound.narrow_to(lambda tokens: cost_usd(tokens) <= refusal.room_usd):
            return
        if bound.cut_at and cost_usd(bound.fewest_useful) > refusal.limit_usd:  # Waiting would never end.
            problem = f"the reply was cut at {bound.cut_at:,} tokens, and a day's budget has no room for twice that"
            raise Fault(Cause.TRUNCATED, problem).retryable()
        if not bound.holds and refusal.room_usd > 0:
            raise OverBudget(f"{refusal} (the server keeps to no max_tokens, so a call reserves {bound.max_tokens:,})")
        raise refusal


def _response_format(mode: str, form: ReplyFormat) -> dict[str, Any]:
    if mode == "json_schema":
        schema = {"name": "answer", "schema": form.schema, "strict": is_strict(form.schema)}
        return {"response_format": {"type": mode, "json_schema": schema}}
    return {} if mode == "text" else {"response_format": {"type": mode}}
