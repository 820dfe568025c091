"""The support bot: keyword search, an order tool and template replies, traced in OpenInference's convention.

Its clock is simulated, so that days of traffic take a moment. Its tokens are words.
"""

import json
import random
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from opentelemetry.trace import Span, StatusCode, Tracer

from spanjudge.demo import shop

MODEL = "templates"
SYSTEM_PROMPT = "You are the support assistant of an outdoor shop. Answer only from the sources given."
OUTAGE_RATE, OUTAGE_MS = 0.06, 5_000


@dataclass(frozen=True)
class Release:
    version: str
    documents: int  # retrieved for each question
    ms_per_token: float
    invention_rate: float
    bad_call_rate: float
    tries: int  # of a tool call that fails, each time with the same arguments


OLD_RELEASE = Release("1.4.0", documents=2, ms_per_token=22, invention_rate=0.02, bad_call_rate=0, tries=1)
NEW_RELEASE = Release("1.5.0", documents=3, ms_per_token=14, invention_rate=0.4, bad_call_rate=0.3, tries=3)


@dataclass
class Conversation:
    """One customer's session with one release of the bot."""

    tracer: Tracer
    release: Release
    chance: random.Random
    user_id: str
    now_ns: int
    went_wrong: bool = False
    _history: list[tuple[str, str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._session_id = f"chat-{self.now_ns // 1_000_000:x}"

    def ask(self, message: str) -> None:
        """One turn, which is one trace."""
        self._history.append(("user", message))
        with self._span("support_bot", "AGENT", {"input.value": message}) as span:
            if order := re.search(shop.ORDER_ID, message):
                reply = self._about_order(order[0])
            elif message in shop.THANKS:
                reply = self._write("You're welcome. Enjoy the trail!")
            elif message in shop.COMPLAINTS:
                reply = self._write("I'm sorry about that. I am passing you to our support team.")
            else:
                reply = self._from_articles(message)
            span.set_attribute("output.value", reply)
        self._history.append(("assistant", reply))

    def wait(self, typical_ms: float) -> None:
        self.now_ns += int(typical_ms * self.chance.lognormvariate(0, 0.4) * 1e6)

    def _from_articles(self, question: str) -> str:
        with self._span("search_help", "RETRIEVER", {"input.value": question}) as span:
            self.wait(60)
            found = shop.search(question, self.release.documents)
            for position, (article, score) in enumerate(found):
                key = f"retrieval.documents.{position}.document"
                span.set_attributes({f"{key}.id": article.id, f"{key}.content": article.text, f"{key}.score": score})
        (best, score), sources = found[0], "\n".join(article.text for article, _ in found)
        invents = self.chance.random() < self.release.invention_rate
        self.went_wrong |= invents or not score
        opening = self.chance.choice(("", "", "Sure. ", "Good question. ", "Happy to help. "))
        return self._write(opening + (best.invention if invents else f"{best.answer} {best.detail}"), sources)

    def _about_order(self, order_id: str) -> str:
        arguments: dict[str, object] = {"order_id": order_id}
        if self.chance.random() < self.release.bad_call_rate:
            mistakes: list[dict[str, object]] = [{"order_id": int(order_id[2:])}, {"order": order_id}]
            arguments = self.chance.choice(mistakes)
        for _ in range(self.release.tries):
            with suppress(ValueError, TimeoutError):
                order = self._look_up(arguments)
                reply = "Your order {order} is {status}, and is due on {due}.".format(**order)
                return self._write(reply, json.dumps(order))
        self.went_wrong = True
        return self._write("Sorry, I could not look up that order. Please try again later.")

    def _look_up(self, arguments: dict[str, object]) -> dict[str, str]:
        name, sent = str(shop.ORDER_TOOL["name"]), json.dumps(arguments)
        call = "llm.output_messages.0.message.tool_calls.0.tool_call.function"
        offered = {"llm.tools.0.tool.json_schema": json.dumps({"type": "function", "function": shop.ORDER_TOOL})}
        self._model_call("choose_tool", {f"{call}.name": name, f"{call}.arguments": sent, **offered}, sent)
        with self._span(name, "TOOL", {"tool.name": name, "input.value": sent}) as span:
            self.wait(180)
            order = shop.lookup_order(arguments)
            if self.chance.random() < OUTAGE_RATE:
                self.wait(OUTAGE_MS)
                raise TimeoutError("the order service did not answer")
            span.set_attribute("output.value", json.dumps(order))
        return order

    def _write(self, reply: str, sources: str = "") -> str:
        self._model_call("write_reply", {"llm.output_messages.0.message.content": reply}, reply, sources)
        return reply

    def _model_call(self, name: str, output: Mapping[str, str], written: str, sources: str = "") -> None:
        messages = [("system", f"{SYSTEM_PROMPT}\n\n{sources}".strip()), *self._history]
        attributes = {"llm.model_name": MODEL, "llm.output_messages.0.message.role": "assistant", **output}
        for index, (role, content) in enumerate(messages):
            key = f"llm.input_messages.{index}.message"
            attributes |= {f"{key}.role": role, f"{key}.content": content}
        with self._span(name, "LLM", attributes) as span:
            tokens = len(written.split())
            span.set_attribute("llm.token_count.prompt", sum(len(content.split()) for _, content in messages))
            span.set_attribute("llm.token_count.completion", tokens)
            self.wait(250 + tokens * self.release.ms_per_token)

    @contextmanager
    def _span(self, name: str, kind: str, attributes: Mapping[str, str]) -> Iterator[Span]:
        shared = {
            "openinference.span.kind": kind,
            "session.id": self._session_id,
            "user.id": self.user_id,
            "release": self.release.version,
        }
        with self.tracer.start_as_current_span(
            name, attributes={**shared, **attributes}, start_time=self.now_ns, end_on_exit=False, record_exception=False
        ) as span:
            try:
                self.wait(3)
                yield span
                span.set_status(StatusCode.OK)
            except Exception as error:
                span.add_event(
                    "exception", {"exception.type": type(error).__name__, "exception.message": str(error)}, self.now_ns
                )
                span.set_status(StatusCode.ERROR, str(error))
                raise
            finally:
                span.end(self.now_ns)
