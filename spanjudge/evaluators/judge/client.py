"""A judge: asks any OpenAI-compatible server for a validated answer, in the best form that the server knows."""

import asyncio
import hashlib
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from spanjudge.errors import UsageError
from spanjudge.evaluators.judge.endpoint import Endpoint, JudgeCall
from spanjudge.evaluators.judge.faults import Cause, Fault
from spanjudge.evaluators.judge.hooks import cached_reply, current_hooks
from spanjudge.evaluators.judge.negotiation import Negotiator
from spanjudge.evaluators.judge.prompts import Messages, sendable, size_of
from spanjudge.evaluators.judge.replies import ReplyFormat
from spanjudge.evaluators.judge.settings import JudgeSpec
from spanjudge.evaluators.result import EvaluationError
from spanjudge.yaml_files import validated

TYPICAL_COMPLETION_TOKENS = 100
MAX_REPLY_CHARS_KEPT = 20_000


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
        self._negotiator = Negotiator(self._endpoint, spec.model_settings)
        self._in_flight: dict[tuple[asyncio.AbstractEventLoop, str], asyncio.Future[str | EvaluationError | None]] = {}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.model!r}>"

    @property
    def priced(self) -> bool:
        """Whether a price is stated or known."""
        return self.cost_usd(1, 1) is not None

    @property
    def paused(self) -> str | None:
        """Why calls fail fast, if they do. After a cool-down the next call goes through, and ends this if it works."""
        return self._endpoint.health.paused

    def cost_usd(self, prompt_tokens: int, completion_tokens: int) -> float | None:
        return self._endpoint.cost_usd(prompt_tokens, completion_tokens)

    def request_digest(self, request: object) -> str:
        """What a reply is cached by. A question's `request` is `[the messages as sent, the reply's schema]`."""
        return hashlib.sha256(json.dumps([self.spec.url(), self.spec.model_settings, request]).encode()).hexdigest()

    def estimate(self, messages: Messages) -> tuple[int, int, float | None]:
        """The likely prompt tokens, completion tokens and cost of a call. Nothing is sent."""
        prompt_tokens = size_of(messages) // 4
        completion_tokens = min(TYPICAL_COMPLETION_TOKENS, self._negotiator.bounds.most)
        return prompt_tokens, completion_tokens, self.cost_usd(prompt_tokens, completion_tokens)

    async def ask(self, messages: Messages, schema: ReplyFormat | Mapping[str, Any] | type[BaseModel]) -> Answer:
        """Ask for an object that fits a JSON Schema (giving a dict) or a pydantic model (giving an instance).

        Raises EvaluationError, whose metadata keeps the raw reply and what was spent.
        """
        form = schema if isinstance(schema, ReplyFormat) else ReplyFormat(schema)
        sent = form.messages([{**message, "content": _redacted(message["content"])} for message in messages])
        call = self._call(size_of(sent) // 4 + TYPICAL_COMPLETION_TOKENS)

        async def fetch() -> tuple[str, Any]:
            negotiator = self._negotiator
            return await self._endpoint.run(call, lambda: negotiator.complete(sent, form, call), negotiator.test)

        return await self._answer([sent, form.schema], call, fetch, form.read)

    async def embed(self, texts: Sequence[str]) -> Answer:
        """One vector per text, from the embeddings endpoint."""
        body = {"model": self.model, "input": [sendable(_redacted(text)) for text in texts], **self.spec.params}
        call = self._call(size_of([{"content": text} for text in texts]) // 4)

        async def request() -> tuple[str, Any]:
            vectors = _vectors(await self._endpoint.send("/embeddings", body, call, 0), len(texts))
            return json.dumps(vectors), vectors

        async def test(call: JudgeCall) -> None:
            await self._endpoint.send("/embeddings", {**body, "input": ["test"]}, call, 0)

        answer = await self._answer(body, call, lambda: self._endpoint.run(call, request, test), json.loads)
        del answer.metadata["reply"]
        return answer

    async def aclose(self) -> None:
        """Close the running loop's connections now. They close by themselves when the loop ends."""
        await self._endpoint.aclose()

    def _call(self, expected_tokens: int) -> JudgeCall:
        return JudgeCall(expected_tokens, current_hooks().deadline_s or self.spec.timeout_s)

    async def _answer(
        self,
        request: object,
        call: JudgeCall,
        fetch: Callable[[], Awaitable[tuple[str, Any]]],
        read: Callable[[str], Any],
    ) -> Answer:
        ended = current_hooks().ended or (lambda *_: None)
        try:
            answer = await self._find_answer(request, call, fetch, read)
        except EvaluationError as error:
            ended(request, error)
            raise
        ended(request, None)
        return answer

    async def _find_answer(
        self,
        request: object,
        call: JudgeCall,
        fetch: Callable[[], Awaitable[tuple[str, Any]]],
        read: Callable[[str], Any],
    ) -> Answer:
        """Answer from the cache, from an identical call in flight, or else by fetching."""
        cache = current_hooks().cache
        if cache is None:
            return (await self._fetch(call, fetch))[1]
        key = cache.key(self.request_digest(request))
        flight = asyncio.get_running_loop(), key
        shared: str | EvaluationError | None = await cached_reply(cache, key)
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

    async def _fetch(self, call: JudgeCall, fetch: Callable[[], Awaitable[tuple[str, Any]]]) -> tuple[str, Answer]:
        try:
            reply, value = await fetch()
        except Fault as fault:
            raise EvaluationError(str(fault), metadata=self._metadata(call.usage, fault.reply)) from None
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


def _redacted(text: str) -> str:
    redact = current_hooks().redact
    return redact(text) if redact else text


def _vectors(reply: dict[str, Any], count: int) -> list[list[float]]:
    try:
        rows = sorted(reply["data"], key=lambda row: row.get("index", 0))
        vectors = [[float(number) for number in row["embedding"]] for row in rows]
    except (LookupError, TypeError, ValueError, AttributeError):
        vectors = []
    if len(vectors) != count or len({len(vector) for vector in vectors}) > 1:
        raise Fault(Cause.INVALID, f"it does not hold {count} embeddings of one size", json.dumps(reply))
    return vectors
