"""What an agent did, as numbered steps for a judge to read. Each thing is said once, and no prompt is repeated."""

import string
from collections import defaultdict
from collections.abc import Iterator

from spanjudge.evaluators.shortening import FAILED
from spanjudge.scheduler.records.fields import Record, Spans, Traces
from spanjudge.scheduler.records.tool_calls import Call, ancestors, calls_of
from spanjudge.text import as_text, plural

MAX_DETAIL_CHARS = 2_000  # of a call's arguments, a result or an error message

_WORD = string.ascii_letters + string.digits + "@._%+-"
_NUMBER = string.digits + " ().+-"


def trajectory(traces: Traces) -> str | None:
    calls = defaultdict(list)
    for call in calls_of([spans for _, spans in traces]):
        calls[call.span["trace_id"]].append(call)
    steps = [step for trace, spans in traces for step in _Turn(trace, spans).steps(calls[trace["trace_id"]])]
    # Further lines of a step are indented, so that no text can pass for a step of its own.
    return (
        "\n".join(f"{number}. " + "\n   ".join(filter(None, step.splitlines())) for number, step in enumerate(steps, 1))
        or None
    )


class _Turn:
    """The steps of one trace."""

    def __init__(self, trace: Record, spans: Spans) -> None:
        self._trace, self._spans = trace, spans
        self._by_id = {span["span_id"]: span for span in spans}
        self._above_failures = {span["parent_id"] for span in spans if span["status"] == "ERROR"}
        acting = (self._agent_of(span) for span in spans if span["kind"] in ("LLM", "TOOL"))
        self._acting = {agent["span_id"] for agent in acting if agent}
        # An agent with no step of its own but other agents below it is only their wrapper.
        wrappers = {agent["span_id"] for span in spans if span["kind"] == "AGENT" and (agent := self._agent_of(span))}
        self._agents = [
            span
            for span in spans
            if span["kind"] == "AGENT" and (span["span_id"] in self._acting or span["span_id"] not in wrappers)
        ]
        self._is_team = len({_name(agent) for agent in self._agents}) > 1

    def steps(self, calls: list[Call]) -> Iterator[str]:
        timed = [*self._changes_of_agent(), *self._said(), *map(self._called, calls), *self._other_steps()]
        asked, answer = self._trace["input"], self._trace["output"]
        if asked:
            yield f"user: {asked}"
        yield from (step for _, step in sorted(timed, key=lambda pair: pair[0]))
        if answer is not None:
            yield f"answer: {answer or '(empty)'}"
        elif self._trace["failed"]:
            yield f"{FAILED} the run ended in an error, with no answer"
        elif asked:
            yield "no answer was recorded"

    def _changes_of_agent(self) -> Iterator[tuple[int, str]]:
        previous: Record | None = None
        for agent in self._agents if self._is_team else ():
            caller = self._agent_of(agent)
            if caller and caller["span_id"] in self._acting:
                task = f": {_clipped(agent['input'])}" if agent["input"] else ""
                yield agent["start_ns"], f"{_name(caller)} delegates to {_name(agent)}{task}"
                continue
            if previous and previous["end_ns"] <= agent["start_ns"] and _name(previous) != _name(agent):
                yield agent["start_ns"], f"hand-off from {_name(previous)} to {_name(agent)}"
            previous = agent

    def _said(self) -> list[tuple[int, str]]:
        """What models and sub-agents wrote on the way. A parent, or a second library, repeats the text before it."""
        spoken = [span for span in self._spans if span["kind"] in ("LLM", "AGENT") and span["output"]]
        timed = sorted((span["start_ns" if span["kind"] == "LLM" else "end_ns"], at) for at, span in enumerate(spoken))
        said, last = [], None
        for at_ns, at in timed:
            if (span := spoken[at])["output"] != last:
                last = span["output"]
                said.append((at_ns, f"{self._by(span)}assistant: {last}"))
        return said[:-1] if last == self._trace["output"] else said

    def _called(self, call: Call) -> tuple[int, str]:
        arguments = "" if call.arguments in (None, {}) else _clipped(as_text(call.arguments))
        result = "" if call.result is None else f" -> {_clipped(call.result) or '(empty)'}"
        return (
            call.at_ns,
            f"{f'{FAILED} ' if call.error else ''}{self._by(call.span)}call {call.name}({arguments}){result}",
        )

    def _other_steps(self) -> Iterator[tuple[int, str]]:
        """Retrievals, and each failure where it began."""
        for span in self._spans:
            if span["status"] == "ERROR" and span["kind"] != "TOOL" and span["span_id"] not in self._above_failures:
                reason = f": {_clipped(span['status_message'])}" if span["status_message"] else ""
                yield span["end_ns"], f"{FAILED} {self._by(span)}{span['name']}{reason}"
            elif span["kind"] == "RETRIEVER":
                found = "" if span["documents"] is None else f" -> {plural(len(span['documents']), 'document')}"
                yield span["start_ns"], f"{self._by(span)}retrieve({_clipped(span['input'] or '')}){found}"

    def _agent_of(self, span: Record) -> Record | None:
        return next((above for above in ancestors(span, self._by_id) if above["kind"] == "AGENT"), None)

    def _by(self, span: Record) -> str:
        agent = self._is_team and (span if span["kind"] == "AGENT" else self._agent_of(span))
        return f"[{_name(agent)}] " if agent else ""


def _name(agent: Record) -> str:
    return str(agent["name"]).removeprefix("invoke_agent ")


def _clipped(text: str) -> str:
    """Never within an address or a number, since redaction comes later and would not know half of one."""
    if len(text) <= MAX_DETAIL_CHARS:
        return text
    kept = text[:MAX_DETAIL_CHARS].rstrip(_WORD).rstrip(_NUMBER)
    return f"{kept} [and {len(text) - len(kept):,} more characters]"
