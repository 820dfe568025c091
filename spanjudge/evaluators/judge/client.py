"""A judge: asks any OpenAI-compatible server for a validated answer, in the best form that the server knows."""

import asyncio
import hashlib
import json
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from spanjudge.errors import UsageError
from spanjudge.evaluators.judge.endpoint import Call, Endpoint, token_counts
from spanjudge.evaluators.judge.faults import ABOUT_FORMAT, Cause, Fault
from spanjudge.evaluators.judge.hooks import current_hooks
from spanjudge.evaluators.judge.replies import ReplyFormat, is_strict
from spanjudge.evaluators.judge.settings import JudgeSpec
from spanjudge.evaluators.result import EvaluationError
from spanjudge.text import well_formed
from spanjudge.yaml_files import validated

TYPICAL_COMPLETION_TOKENS = 100
MIN_COMPLETION_RESERVE = 1_024
MAX_REPLY_CHARS_KEPT = 20_000

_MODES = ("json_schema", "json_object", "text")
_UNSUPPORTED = re.compile(r"unsupported|not support|unknown|unrecogni[sz]ed|not (permitted|allowed)", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Answer:
    """A valid answer, and the `model`, tokens, `cost_usd`, `latency_ms` and raw `reply` behind it."""

    value: Any
    metadata: dict[str, Any]


class Judge:
    """An LLM endpoint with its limits and price. Share one between evaluators, so that they share its rate."""

    def __init__(self, spec: JudgeSpec, *, name: str | None = None, api_key: str | None = None) -> None:
        self.spec, self.name, self.model = spec, name or spec.model, spec.model
        self._endpoint = Endpoint(spec, self.name, api_key)
        self._settings = spec.model_settings
        self._mode, self._mode_has_worked = 0, False
        self._longest_completion = 0
        self._in_flight: dict[tuple[asyncio.AbstractEventLoop, str], asyncio.Future[str | EvaluationError | None]] = {}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.model!r}>"

    @property
    def priced(self) -> bool:
        """Whether a price is stated or known."""
        return self._endpoint.cost_usd(1, 1) is not None

    @property
    def paused(self) -> str | None:
        """Why calls fail fast, if they do. After a cool-down the next call goes through, and ends this if it works."""
        return self._endpoint.paused

    def estimate(self, messages: Sequence[Mapping[str, str]]) -> tuple[int, int, float | None]:
        """The likely prompt tokens, completion tokens and cost of a call. Nothing is sent."""
        prompt_tokens = _size(messages) // 4
        completion_tokens = min(TYPICAL_COMPLETION_TOKENS, self._token_limit() or TYPICAL_COMPLETION_TOKENS)
        return prompt_tokens, completion_tokens, self._endpoint.cost_usd(prompt_tokens, completion_tokens)

    async def ask(
        self, messages: Sequence[Mapping[str, str]], schema: ReplyFormat | Mapping[str, Any] | type[BaseModel]
    ) -> Answer:
        """Ask for an object that fits a JSON Schema (giving a dict) or a pydantic model (giving an instance).

        Raises EvaluationError, whose metadata keeps the raw reply and what was spent.
        """
        form = schema if isinstance(schema, ReplyFormat) else ReplyFormat(schema)
        sent = form.messages(messages)
        size = _size(sent)
        # No token is shorter than a byte. The completion has a true bound only if the user set one.
        completion = self._token_limit() or max(MIN_COMPLETION_RESERVE, 2 * self._longest_completion)
        call = self._call(size // 4 + TYPICAL_COMPLETION_TOKENS, size, completion)
        return await self._answer([sent, form.schema], call, lambda: self._complete(sent, form, call), form.read)

    async def embed(self, texts: Sequence[str]) -> Answer:
        """One vector per text, from the embeddings endpoint."""
        body = {"model": self.model, "input": [well_formed(text) for text in texts], **self.spec.params}
        size = _size([{"content": text} for text in texts])
        call = self._call(size // 4, size, 0)

        async def fetch() -> tuple[str, Any]:
            vectors = _vectors(await self._endpoint.send("/embeddings", body, call), len(texts))
            return json.dumps(vectors), vectors

        answer = await self._answer(body, call, fetch, json.loads)
        del answer.metadata["reply"]
        return answer

    async def aclose(self) -> None:
        """Close the running loop's connections now. They close by themselves when the loop ends."""
        await self._endpoint.aclose()

    def _token_limit(self) -> int | None:
        limit = self._settings.get("max_tokens") or self._settings.get("max_completion_tokens")
        return limit if isinstance(limit, int) else None

    def _call(self, expected_tokens: int, max_prompt_tokens: int, max_completion_tokens: int) -> Call:
        hooks = current_hooks()
        max_cost_usd = self._endpoint.cost_usd(max_prompt_tokens, max_completion_tokens) if hooks.meter else None
        return Call(expected_tokens, max_cost_usd, hooks.deadline_s or self.spec.timeout_s)

    async def _answer(
        self, request: object, call: Call, fetch: Callable[[], Awaitable[tuple[str, Any]]], read: Callable[[str], Any]
    ) -> Answer:
        """Answer from the cache, from an identical call in flight, or else by fetching."""
        cache = current_hooks().cache
        if cache is None:
            return (await self._fetch(call, fetch))[1]
        key = hashlib.sha256(json.dumps([self.spec.url(), self.spec.model_settings, request]).encode()).hexdigest()
        flight = asyncio.get_running_loop(), key
        shared: str | EvaluationError | None = cache.get(key)
        while shared is None and flight in self._in_flight:
            shared = await asyncio.shield(self._in_flight[flight])
        if isinstance(shared, EvaluationError):
            metadata = self._metadata({}, shared.metadata.get("reply"))
            raise EvaluationError(str(shared), retryable=shared.retryable, metadata=metadata)
        if shared is not None:
            try:
                value = read(shared)
            except ValueError:
                shared = None  # A damaged entry is a miss.
            else:
                cache.put(key, shared)
                free = {"prompt_tokens": 0, "completion_tokens": 0, "cost_usd": 0.0, "cached": True}
                return Answer(value, self._metadata(free, shared))
        self._in_flight[flight] = done = flight[0].create_future()
        try:
            shared, answer = await self._fetch(call, fetch)
            cache.put(key, shared)
            return answer
        except EvaluationError as error:
            # The others may have another budget, so each finds out for itself whether it must wait.
            shared = None if error.waiting else error
            raise
        finally:
            self._in_flight.pop(flight, None)
            done.set_result(shared)

    async def _fetch(self, call: Call, fetch: Callable[[], Awaitable[tuple[str, Any]]]) -> tuple[str, Answer]:
        try:
            reply, value = await fetch()
        except Fault as fault:
            raise EvaluationError(well_formed(str(fault)), metadata=self._metadata(call.usage, fault.reply)) from None
        except EvaluationError as error:
            error.metadata = self._metadata(call.usage, error.metadata.get("reply"))
            raise
        return reply, Answer(value, self._metadata(call.usage, reply))

    def _metadata(self, usage: Mapping[str, Any], reply: str | None) -> dict[str, Any]:
        return {
            "model": self.model,
            **dict.fromkeys(("prompt_tokens", "completion_tokens", "cost_usd")),
            **usage,
            "latency_ms": round(usage.get("latency_ms", 0.0), 1),
            "reply": reply and reply[:MAX_REPLY_CHARS_KEPT],
        }

    async def _complete(self, messages: list[dict[str, str]], form: ReplyFormat, call: Call) -> tuple[str, Any]:
        """Step down through the modes until one gives a valid answer, and start there from then on."""
        mode, invalid = self._mode, None
        while True:
            settings = self._settings
            body = {**settings, "messages": messages, **_response_format(_MODES[mode], form)}
            try:
                reply = await self._endpoint.send("/chat/completions", body, call)
                text = self._text(reply, messages)
                try:
                    value = form.read(text)
                except ValueError as problem:
                    raise Fault(Cause.INVALID, str(problem), text) from None
            except Fault as fault:
                if fault.cause is Cause.REJECTED and self._drop_setting(settings, fault):
                    continue
                invalid = invalid or (fault if fault.cause is Cause.INVALID else None)
                if mode == len(_MODES) - 1 or not self._may_be_the_mode(fault, mode):
                    raise (invalid or fault) from None
                mode += 1
                continue
            if not self._mode_has_worked:
                self._mode, self._mode_has_worked = mode, True
            return text, value

    def _may_be_the_mode(self, fault: Fault, mode: int) -> bool:
        if fault.cause is Cause.REJECTED and ABOUT_FORMAT.search(f"{fault.param} {fault.message}"):
            return True
        is_trusted = self._mode_has_worked and mode >= self._mode
        return fault.cause in (Cause.REJECTED, Cause.INVALID) and not is_trusted

    def _drop_setting(self, sent: dict[str, Any], fault: Fault) -> bool:
        """Stop sending a setting that the server says it does not know. `max_tokens` goes by its newer name."""
        optional = [name for name in sent if name != "model"]
        named = [fault.param] if fault.param in optional else [name for name in optional if name in fault.message]
        if not named or not _UNSUPPORTED.search(fault.reply or ""):
            return False
        settings = dict(self._settings)
        value = settings.pop(str(named[0]), None)
        if named[0] == "max_tokens" and value is not None:
            settings["max_completion_tokens"] = value
        self._settings = settings
        return True

    def _text(self, reply: dict[str, Any], messages: list[dict[str, str]]) -> str:
        """The text of a complete reply to the whole prompt. Only finish reasons known to be bad are faults."""
        try:
            choice = reply["choices"][0]
            message, finish = choice.get("message") or {}, choice.get("finish_reason")
            content, refusal = message.get("content") or "", message.get("refusal")
            parts = content if isinstance(content, list) else [{"text": content}]
            text = well_formed("".join(part.get("text", "") for part in parts))
        except (LookupError, TypeError, AttributeError):
            raise Fault(Cause.INVALID, "it is not a chat completion", json.dumps(reply)) from None
        prompt_tokens, completion_tokens, _ = token_counts(reply)
        self._longest_completion = max(self._longest_completion, completion_tokens)
        if refusal or finish == "refusal":
            raise Fault(Cause.REFUSED, f"the model declined: {str(refusal or text)[:200]}", str(refusal or text))
        if finish == "content_filter":
            raise Fault(Cause.FILTERED, "the provider withheld the reply", text)
        if finish in ("length", "max_tokens"):
            limit = self._token_limit() or "the server's default"
            raise Fault(Cause.TRUNCATED, f"the reply hit the token limit: raise max_tokens from {limit}", text)
        if prompt_tokens and _was_cut(messages, prompt_tokens):
            problem = f"the server read only {prompt_tokens} tokens of it: raise the model's context size"
            raise Fault(Cause.TOO_LONG, problem, text)
        return text


class LLM(Judge):
    """A judge by provider and model. It takes the options of a judge in the config, and `api_key`."""

    def __init__(self, provider: str = "openai", model: str | None = None, **options: Any) -> None:
        api_key = options.pop("api_key", None)
        spec = validated(JudgeSpec, {"provider": provider, **options} | ({"model": model} if model else {}))
        super().__init__(spec, api_key=api_key)


class OpenAIModel(LLM):
    """A model of OpenAI, or of any compatible server at `base_url`."""

    def __init__(self, model: str = "gpt-4o-mini", **options: Any) -> None:
        super().__init__(model=model, **options)


def as_judge(model: Judge | str | None) -> Judge:
    """The judge that a user gave, or the OpenAI model that they named."""
    if isinstance(model, str):
        return OpenAIModel(model)
    if not isinstance(model, Judge):
        raise UsageError(f"this evaluator needs a judge, such as model=OpenAIModel('gpt-4o-mini'), not {model!r:.80}")
    return model


def _size(messages: Sequence[Mapping[str, str]]) -> int:
    """Bytes, with room for the tokens that frame each message."""
    return sum(len(message["content"].encode(errors="replace")) + 16 for message in messages)


def _response_format(mode: str, form: ReplyFormat) -> dict[str, Any]:
    if mode == "json_schema":
        schema = {"name": "answer", "schema": form.schema, "strict": is_strict(form.schema)}
        return {"response_format": {"type": mode, "json_schema": schema}}
    return {} if mode == "text" else {"response_format": {"type": mode}}


def _was_cut(messages: list[dict[str, str]], prompt_tokens: int) -> bool:
    """Whether the server counted fewer tokens than any tokenizer could. No context is under 1,024 tokens."""
    if prompt_tokens < 1_024 or _size(messages) < 5 * prompt_tokens:
        return False
    words = (word for message in messages for word in re.findall(r"[^\W_]+", message["content"]))
    return prompt_tokens < 0.8 * sum(max(1, len(word) // 10) for word in words)


def _vectors(reply: dict[str, Any], count: int) -> list[list[float]]:
    try:
        rows = sorted(reply["data"], key=lambda row: row.get("index", 0))
        vectors = [[float(number) for number in row["embedding"]] for row in rows]
    except (LookupError, TypeError, ValueError, AttributeError):
        vectors = []
    if len(vectors) != count or len({len(vector) for vector in vectors}) > 1:
        raise Fault(Cause.INVALID, f"it does not hold {count} embeddings of one size", json.dumps(reply))
    return vectors
