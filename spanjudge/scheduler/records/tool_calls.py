"""The tool calls of a trace or session: in order, each once, and with how each ended.

One call can show in up to three places: the model's request, the span of the tool's run, and the result message in the
next request. Agents reuse call ids and many spans have none, so these are matched by name, arguments and time.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import msgspec

from spanjudge.evaluators.values import opened
from spanjudge.scheduler.records.fields import Record, Spans
from spanjudge.text import as_text

_MERGED = "(merged tools)"  # Google ADK adds a TOOL span that sums up parallel calls
_EXECUTION = "claude_code.tool.execution"  # has the status of the TOOL span above it

_canonical = msgspec.json.Encoder(order="sorted").encode
_when = attrgetter("at_ns")


class Call(msgspec.Struct, gc=False):
    name: str
    arguments: Any
    id: str | None
    span: Record  # that asked for it or, if none did, that ran it
    at_ns: int
    result: str | None = None
    error: bool | None = None  # None while nothing shows how it ended
    answered: bool = False  # a message has given its result

    def as_record(self) -> Record:
        record = {"name": self.name, "arguments": self.arguments, "id": self.id}
        if self.result is not None:
            record["result"] = self.result
        if self.error is not None:
            record["error"] = self.error
        return record


def calls_of(traces: Sequence[Spans]) -> list[Call]:
    """A call that one trace asks for may be run, or answered, in the next."""
    requests: list[Call] = []
    runs: list[Call] = []
    for spans in traces:
        if any(span["tool_calls"] or span["kind"] == "TOOL" or span["agent_messages"] for span in spans):
            by_id = {span["span_id"]: span for span in spans}
            ran = _runs(spans, by_id)
            only_agents = not ran and not any(span["tool_calls"] and span["kind"] == "LLM" for span in spans)
            requests += (only_agents and _listed_by_agent(spans)) or _requests(spans, by_id)
            runs += ran
    requests.sort(key=_when)
    unasked = _match_runs(requests, runs) if requests and runs else runs
    if requests:
        results = _Results(requests)
        for span in (span for spans in traces for span in spans if span["latest_messages"]):
            results.read(_after_last("assistant", span["latest_messages"]), span["start_ns"])
    return sorted([*requests, *unasked], key=_when)


def ancestors(span: Record, by_id: dict[str, Record]) -> Iterator[Record]:
    """Nearest first. Ends on a cycle too."""
    for _ in by_id:
        if (parent := by_id.get(span["parent_id"])) is None:
            return
        yield (span := parent)


def _requests(spans: Spans, by_id: dict[str, Record]) -> list[Call]:
    """The calls that models asked for, less those that a parent or a second library records again."""
    seen: dict[Hashable, list[Call]] = defaultdict(list)
    requests = []
    for span in sorted((span for span in spans if span["tool_calls"]), key=lambda span: span["kind"] != "LLM"):
        is_model = span["kind"] == "LLM"
        repeated: set[int] = set()
        for listed in span["tool_calls"]:
            call = _call(listed, span, span["start_ns" if is_model else "end_ns"])
            alike = seen[_exactly(call)]
            # Two views of one model call are next to each other in time. An agent's may enclose many calls.
            for earlier in alike[-len(span["tool_calls"]) :] if is_model else alike[::-1]:
                if id(earlier) not in repeated and _is_repeat(call, earlier, by_id):
                    repeated.add(id(earlier))
                    earlier.id = earlier.id or call.id
                    break
            else:
                alike.append(call)
                requests.append(call)
    return requests


def _is_repeat(call: Call, earlier: Call, by_id: dict[str, Record]) -> bool:
    if call.span is earlier.span or (call.id and earlier.id and call.id != earlier.id):
        return False
    return _encloses(call.span, earlier.span, by_id) or _encloses(earlier.span, call.span, by_id)


def _encloses(outer: Record, inner: Record, by_id: dict[str, Record]) -> bool:
    """By descent or, as one library's span is not always the parent of another's, by time."""
    before, after = inner["start_ns"] - outer["start_ns"], outer["end_ns"] - inner["end_ns"]
    return (before > 0 and after > 0) or any(above is outer for above in ancestors(inner, by_id))


def _listed_by_agent(spans: Spans) -> list[Call]:
    """For a framework that traces only its agents, with the whole run as their output.

    Pipecat shows a call only in the history of the later model calls, of which the last has its final result.
    """
    calls: dict[Hashable, Call] = {}
    listed_until_ns = -1
    for span in spans:
        if span["agent_messages"] and span["end_ns"] > listed_until_ns:  # else its parent has listed them
            listed_until_ns = span["end_ns"]
            latest: list[Call] = []
            for message in _after_last("user", span["agent_messages"]):
                if message["role"] == "tool":
                    _answer(latest, message)
                elif asked := [_call(listed, span, span["start_ns"]) for listed in message.get("tool_calls", ())]:
                    latest = [*(call for call in latest if not call.answered), *asked]
                    for call in asked:
                        key = (call.id, _exactly(call)) if call.id and span["kind"] == "LLM" else id(call)
                        if earlier := calls.get(key):
                            call.span, call.at_ns = earlier.span, earlier.at_ns
                        calls[key] = call
    return list(calls.values())


def _runs(spans: Spans, by_id: dict[str, Record]) -> list[Call]:
    """The TOOL spans. One within another of the same tool, as an MCP server's is, is the same run."""
    runs: dict[str, Call] = {}
    failures = {span["parent_id"]: span for span in spans if span["status"] == "ERROR" and span["name"] == _EXECUTION}
    for span in spans:
        if span["kind"] != "TOOL" or span["tool_name"] == _MERGED:
            continue
        outer = span
        for above in ancestors(span, by_id):
            if above["kind"] in ("LLM", "AGENT"):
                break
            if above["kind"] == "TOOL" and above["tool_name"] == span["tool_name"]:
                outer = above
        ending = failures.get(outer["span_id"], outer)
        if (run := runs.get(outer["span_id"])) is None:
            run = Call(outer["tool_name"] or "", opened(outer["input"]), None, outer, outer["start_ns"])
            run.error = ending["status"] == "ERROR"  # the outer one may have tried again
            runs[outer["span_id"]] = run
        if run.result is None or (span is outer and span["tool_result"] is not None):
            run.result = span["tool_result"]
        if run.error and run.result is None:
            run.result = ending["status_message"]
    return list(runs.values())


def _exactly(call: Call) -> Hashable:
    return call.name, _canonical(call.arguments)


# A span may spell the arguments its own way, or bear its function's name rather than the tool's.
_LIKENESSES: tuple[Callable[[Call], Hashable], ...] = (
    _exactly,
    attrgetter("name"),
    lambda call: _canonical(call.arguments) if call.arguments else id(call),
)


def _match_runs(requests: list[Call], runs: list[Call]) -> list[Call]:
    """Give each request the outcome of its run. Returns the runs that no model asked for."""
    for likeness in _LIKENESSES:
        waiting = _grouped((call for call in requests if call.error is None), likeness)
        left = []
        for run in runs:
            alike = waiting.get(likeness(run), [])
            # Only the very same call may seem to be asked for after it ran, by a tool whose clock is behind.
            places = _latest(alike, run.at_ns) or range(bool(alike) and likeness is _exactly)
            if not places:
                left.append(run)
                continue
            request = alike.pop(next((at for at in places if _fits(alike[at], run)), places[0]))
            request.result, request.error = run.result, run.error
        if not (runs := left):
            break
    return runs


def _fits(request: Call, run: Call) -> bool:
    """Whether a run's arguments show the request's values, as they do when printed by Python."""
    if request.arguments == run.arguments or not isinstance(request.arguments, dict):
        return True
    return all(as_text(value) in (run.span["input"] or "") for value in request.arguments.values())


class _Results:
    """Gives result messages to the calls that they answer."""

    def __init__(self, requests: list[Call]) -> None:
        self._requests, self._by_id = requests, _grouped(requests, attrgetter("id"))

    def read(self, messages: Sequence[Record], sent_ns: int) -> None:
        for message in messages:
            if message["role"] == "tool":
                calls = self._by_id.get(message.get("tool_call_id") or "") or self._requests
                _answer([calls[at] for at in _latest(calls, sent_ns - 1)], message)


def _answer(calls: list[Call], message: Record) -> None:
    """The first of these calls that the message can be the result of, and that has none yet, gets it."""
    call_id, name = message.get("tool_call_id"), message.get("name")
    for call in calls:
        is_meant = call.id == call_id if call.id and call_id else name in (None, call.name)
        if is_meant and not call.answered:
            call.answered, call.error = True, bool(call.error or message.get("error"))
            if call.result is None:
                call.result = message["content"] or None  # with capture off it is empty too
            return


def _latest(calls: list[Call], until_ns: int) -> range:
    """The places of the calls that were asked for together, last before this time."""
    end = bisect_right(calls, until_ns, key=_when)
    return range(bisect_left(calls, calls[end - 1].at_ns, key=_when) if end else 0, end)


def _after_last(role: str, messages: Sequence[Record]) -> Sequence[Record]:
    return messages[max((end for end, message in enumerate(messages, 1) if message["role"] == role), default=0) :]


def _call(listed: Record, span: Record, at_ns: int) -> Call:
    return Call(listed["name"], listed["arguments"], listed["id"], span, at_ns)


def _grouped(calls: Iterable[Call], key: Callable[[Call], Hashable]) -> dict[Hashable, list[Call]]:
    groups = defaultdict(list)
    for call in calls:
        groups[key(call)].append(call)
    return groups
