"""The keyless check of tool calls against the tools' own schemas."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from spanjudge.errors import UsageError
from spanjudge.evaluators.checks import Check, parse_json
from spanjudge.evaluators.json_schemas import schema_checker
from spanjudge.evaluators.openapi_schemas import as_json_schema
from spanjudge.evaluators.result import EvaluationError, NotApplicable, Verdict
from spanjudge.evaluators.tool_calls import ToolCall, flat_entries, read_calls
from spanjudge.evaluators.values import opened

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "parameters_json_schema", "parametersJsonSchema")
_ALLOWS_MORE_KEYS = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref", "if"}


class ToolArgumentsValid(Check):
    """Whether each tool call names a tool on offer and fits that tool's JSON Schema."""

    NAME = "tool_arguments"
    REVISION = 3
    CAN_HANG = True

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)

    def check(self, tool_calls: Any, available_tools: Any) -> Verdict:
        calls, tools = read_calls(tool_calls), {tool.get("name"): tool for tool in flat_entries(available_tools)}
        if not calls or not tools:
            raise NotApplicable("the tools on offer are not recorded" if calls else "no tool was called")
        problems = [f"{call.name}: {problem}" for call in calls if (problem := _problem(call, tools))]
        return Verdict(not problems, "; ".join(problems) or None)


def _problem(call: ToolCall, tools: dict[Any, dict[str, Any]]) -> str | None:
    if (tool := tools.get(call.name)) is None:
        return "no such tool is on offer"
    try:
        arguments = parse_json(call.arguments)
    except ValueError as error:
        return f"the arguments are not JSON: {error}"
    schema = next((opened(tool[key]) for key in _SCHEMA_KEYS if tool.get(key) is not None), None)
    if not isinstance(schema, dict):
        if arguments:
            raise NotApplicable(f"the parameters of {call.name} are not recorded")
        return None
    try:
        return _checker(json.dumps(schema))(arguments)
    except UsageError as error:
        raise EvaluationError(f"the parameters of {call.name} are {error}") from None


@lru_cache(maxsize=1_024)
def _checker(schema_json: str) -> Callable[[Any], str | None]:
    schema = json.loads(schema_json)
    schema = as_json_schema(schema["json"] if schema.keys() == {"json"} else schema)  # Bedrock wraps it
    if "properties" in schema and not schema.keys() & _ALLOWS_MORE_KEYS:
        # JSON Schema allows unknown keys by default, but a function called with one fails.
        schema["additionalProperties"] = False
    return schema_checker(schema)
