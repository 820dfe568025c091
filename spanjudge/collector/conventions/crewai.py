"""CrewAI through OpenInference. A task's recorded input is its agent, and what was asked is in its output."""

import re

from spanjudge.collector.conventions.fields import Events, Found
from spanjudge.collector.conventions.values import Attributes, as_dict, as_list, text, word

_PLACEHOLDER = re.compile(r"\{([\w-]+)\}")
_MAX_PLACEHOLDERS = 32  # each may repeat a long input


def amend(found: Found, name: str, attributes: Attributes, events: Events) -> None:
    if found.kind not in ("AGENT", "CHAIN"):
        return
    result = as_dict(found.response)
    if type(raw := result.get("raw")) is str:
        found.output = raw
    if found.kind == "AGENT" and "agent" in as_dict(found.request):
        found.request = None
        found.input = text(result.get("description") or attributes.get("formatted_description"))
    elif "crew_tasks" in attributes:
        found.input = text(_descriptions(result.get("tasks_output")) or _planned(attributes))


def _planned(attributes: Attributes) -> str:
    """A crew lists its tasks before it fills in their placeholders."""
    inputs = as_dict(attributes.get("crew_inputs"))
    tasks = _descriptions(attributes["crew_tasks"])
    return _PLACEHOLDER.sub(lambda match: text(inputs.get(match[1])) or match[0], tasks, count=_MAX_PLACEHOLDERS)


def _descriptions(tasks: object) -> str:
    return "\n\n".join(filter(None, (word(as_dict(task).get("description")) for task in as_list(tasks))))
