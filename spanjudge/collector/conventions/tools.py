"""Read the tools that a model was offered, in any provider's shape."""

from typing import Any

from spanjudge.collector.conventions.fields import Tool
from spanjudge.collector.conventions.values import Attributes, as_dict, as_list, first, label, structure, text

_WRAPPER_KEYS = ("json_schema", "function", "toolSpec", "data")  # outermost first
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "parameters_json_schema", "parametersJsonSchema")


def read_tools(value: Any) -> list[Tool] | None:
    """Read a list of tool definitions, each of which may be JSON text or only a name."""
    tools = []
    for item in map(structure, as_list(value)):
        definition = {"name": item} if type(item) is str and not item.startswith(("{", "[")) else as_dict(item)
        for wrapper in _WRAPPER_KEYS:
            definition = as_dict(definition.get(wrapper)) or definition
        # Gemini groups its functions.
        for member in as_list(first(definition, ("function_declarations", "functionDeclarations")) or definition):
            if tool := _tool(as_dict(member)):
                tools.append(tool)
    return tools or None


def tools_of_request(request: Any) -> Any:
    """The tool definitions in a request or in its parameters."""
    if type(request) is str and '"tools"' not in request and '"functions"' not in request:
        return None
    request = as_dict(request)
    settings = as_dict(first(request, ("config", "toolConfig")))
    return first(request, ("tools", "functions")) or settings.get("tools")


def _tool(definition: Attributes) -> Tool | None:
    # A provider's own tool, such as its web search, has only a type.
    name = label(first(definition, ("name", "type")))
    if name is None:
        return None
    schema = structure(first(definition, _SCHEMA_KEYS))
    if type(schema) is dict and schema.keys() == {"json"}:  # Bedrock
        schema = schema["json"]
    return {"name": name, "description": text(definition.get("description")), "parameters": schema}
