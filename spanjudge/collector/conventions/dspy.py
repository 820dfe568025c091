"""DSPy through OpenInference, which records a model call's request and response as Python prints them."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress

from spanjudge.collector.conventions.fields import Events, Found
from spanjudge.collector.conventions.messages import read_messages, read_replies
from spanjudge.collector.conventions.usage import read_usage
from spanjudge.collector.conventions.values import Attributes, as_dict, unquoted, word
from spanjudge.text import well_formed

# Every text is matched, named or not, so that nothing inside one is taken for an argument.
_ARGUMENT = re.compile(r"""(?:\b(\w+)=)?('(?:[^'\\\n]|\\.)*+'?|"(?:[^"\\\n]|\\.)*+"?|(?<==)\d{1,18})""")


def amend(found: Found, name: str, attributes: Attributes, events: Events) -> None:
    if found.kind != "LLM":
        return
    if (request := word(as_dict(found.request).get("prompt"))).startswith("Request("):
        messages: list[Attributes] = []
        for key, value in _arguments(request):
            if key == "role":
                messages.append({"role": value, "content": []})
            elif key == "text" and messages:
                messages[-1]["content"].append(value)
            elif key == "system":
                found.system = value
        found.request, found.input_messages = None, read_messages(messages)
    if (response := word(unquoted(found.response))).startswith("Response("):
        stated = dict(reversed([*_arguments(response)]))  # a citation has a `text` too
        found.response, found.usage = None, read_usage(stated | {"cached_tokens": stated.get("cache_read_tokens")})
        if "text" in stated and "role" not in stated:  # a reply without text is printed as a message
            found.output_messages = read_replies({"role": "assistant", "content": stated["text"]})


def _arguments(printed: str) -> Iterator[tuple[str, str | int]]:
    for key, literal in _ARGUMENT.findall(printed):
        if key:
            with suppress(SyntaxError, ValueError):  # it was cut off
                value = ast.literal_eval(literal)
                yield key, well_formed(value) if isinstance(value, str) else value
