"""Tools and tool calls, read from records and from the forms that providers give them."""

from dataclasses import dataclass
from typing import Any

from spanjudge.evaluators.checks import parse_json
from spanjudge.evaluators.result import EvaluationError
from spanjudge.evaluators.values import MISSING, opened
from spanjudge.text import as_text

MAX_QUOTED_CHARS = 120

_ARGUMENT_KEYS = ("arguments", "args", "input", "kwargs")
_WRAPPER_KEYS = ("function", "function_call", "functionCall", "toolSpec", "toolUse")
_GROUP_KEYS = ("function_declarations", "functionDeclarations")


@dataclass(slots=True)
class ToolCall:
    step: int  # its place among all the calls, from 1
    name: str | None
    given: Any  # its arguments as they came: JSON text, an object, None if not recorded, or MISSING
    result: Any
    failed: bool

    @property
    def arguments(self) -> Any:
        return {} if self.given is MISSING else opened(self.given) or {}

    @property
    def lacks_content(self) -> bool:
        """As when the application's instrumentation records only the names of calls."""
        return self.given is None and self.result is None

    def __str__(self) -> str:
        return f"{self.name}({quoted(self.arguments)})" if self.arguments else str(self.name)


def read_calls(value: Any) -> list[ToolCall]:
    """None is no calls, and a bare name is a call."""
    calls = []
    for step, entry in enumerate(flat_entries([] if value is None else value), 1):
        given = next((entry[key] for key in _ARGUMENT_KEYS if key in entry), MISSING)
        calls.append(ToolCall(step, entry.get("name"), given, entry.get("result"), bool(entry.get("error"))))
    return calls


def flat_entries(value: Any) -> list[dict[str, Any]]:
    """Calls or tools as flat dicts, also from the forms in which OpenAI, Gemini and Bedrock wrap them."""
    value = _plain(value)
    flat = []
    for entry in map(_plain, value if isinstance(value, list) else [value]):
        if isinstance(entry, dict) and "name" in entry:
            flat.append(entry)
        elif isinstance(entry, str) and entry.strip() and entry.lstrip()[0] not in "[{":
            flat.append({"name": entry.strip()})
        elif not isinstance(entry, dict):
            raise EvaluationError(f"tools and tool calls should be names, or objects with one, not {entry!r:.80}")
        elif inner := next(filter(None, map(entry.get, (*_WRAPPER_KEYS, *_GROUP_KEYS))), None):
            flat += [entry | each for each in flat_entries(inner)]
        elif entry:
            flat.append(entry)
    return flat


def quoted(value: Any) -> str:
    text = " ".join(as_text(value)[: 2 * MAX_QUOTED_CHARS].split())
    return text if len(text) <= MAX_QUOTED_CHARS else text[: MAX_QUOTED_CHARS - 1] + "…"


def _plain(value: Any) -> Any:
    return opened(value) if isinstance(value, str | list | dict) else parse_json(value)
