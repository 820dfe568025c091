"""Prompt templates: Mustache's variables, sections and comments, with data rendered exactly as it is.

Nothing is escaped or expanded twice, and a template can reach only the keys of its data: no files, no attributes.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from spanjudge.errors import UsageError
from spanjudge.evaluators.result import EvaluationError
from spanjudge.evaluators.values import MISSING, descend
from spanjudge.text import as_text, jsonable

MAX_NESTING = 16

_MUSTACHE = re.compile(
    r"(?m:^[ \t]*\{\{(?P<alone>[#^/!][^{}]*)\}\}[ \t]*(?:\r?\n|\Z))"  # A section's own line leaves no trace.
    r"|\{\{\{(?P<triple>[^{}]*)\}\}\}"
    r"|\{\{(?P<tag>[^{}]*)\}\}"
)
_NAME = re.compile(r"\.|[\w-]+(\.[\w-]+)*")
_XML_TAG = re.compile(r"<(/?)([A-Za-z][\w-]*)>")


@dataclass(frozen=True)
class _Tag:
    sign: str  # "" for a variable, "#" for a section, "^" for an inverted one.
    name: str
    body: "list[str | _Tag]" = field(default_factory=list)


class PromptTemplate:
    """One user message, or a list of `{role, content}` messages, with `{{placeholders}}`."""

    def __init__(self, template: "str | Sequence[Mapping[str, str]] | PromptTemplate") -> None:
        self.template: Any = template.template if isinstance(template, PromptTemplate) else template
        messages = [{"role": "user", "content": self.template}] if isinstance(self.template, str) else self.template
        if not messages or not all(_is_message(message) for message in messages):
            raise UsageError("a prompt template is text, or a list of messages that each have a role and text content")
        self.messages = [{"role": message["role"], "content": message["content"]} for message in messages]
        self._parsed = [_parse(message["content"]) for message in self.messages]
        tags = {tag for message in self.messages for tag in _XML_TAG.findall(message["content"])}
        self._delimiters = {name for slash, name in tags if slash and ("", name) in tags}
        self._forged = re.compile(rf"<\s*(?:/\s*)?(?:{'|'.join(self._delimiters) or '(?!)'})\b", re.IGNORECASE)

    @property
    def variables(self) -> dict[str, bool]:
        """The top-level names that the template reads, and whether each is required.

        A list that a section loops over is required. A name that a section only tests is optional.
        """
        required: dict[str, bool] = {}
        for name, is_required in (each for parsed in self._parsed for each in _variables(parsed)):
            required[name] = required.get(name, False) or is_required
        return required

    def require_placeholder(self) -> None:
        if not self.variables:
            raise UsageError("the messages have no placeholder, such as {{output}}, so the judge would see no data")

    def render(self, variables: Mapping[str, Any]) -> list[dict[str, str]]:
        """Fill the placeholders. A missing one is an error.

        If the data holds one of the template's own `<tags>`, the template's get a suffix that the data cannot hold,
        because it is the data's hash. So data can never close its delimiter, and is still not changed.
        """
        data = {name: _plain(value) for name, value in variables.items() if value is not None}
        text = "\n".join(map(as_text, data.values())) if self._delimiters else ""
        suffix = f"-{hashlib.sha256(ascii(text).encode()).hexdigest()[:12]}" if self._forged.search(text) else ""
        return [
            {"role": message["role"], "content": "".join(self._pieces(parsed, [data], suffix))}
            for message, parsed in zip(self.messages, self._parsed, strict=True)
        ]

    def _pieces(self, nodes: list[str | _Tag], scopes: list[Any], suffix: str) -> Iterator[str]:
        for node in nodes:
            if isinstance(node, str):
                yield _XML_TAG.sub(lambda tag: self._suffixed(tag, suffix), node) if suffix else node
                continue
            value = _look_up(node.name, scopes)
            # 0 is an answer like any other, so it opens a section.
            is_empty = value is MISSING or value is None or value is False or value in ("", [], {})
            if not node.sign:
                if value is MISSING:
                    raise EvaluationError(f"the prompt needs {{{{{node.name}}}}}, which the record does not have")
                yield as_text(value)
            elif node.sign == "^" and is_empty:
                yield from self._pieces(node.body, scopes, suffix)
            elif node.sign == "#" and not is_empty:
                for scope in value if isinstance(value, list) and _is_loop(node) else [value]:
                    yield from self._pieces(node.body, [*scopes, scope], suffix)

    def _suffixed(self, tag: re.Match[str], suffix: str) -> str:
        return f"<{tag[1]}{tag[2]}{suffix}>" if tag[2] in self._delimiters else tag[0]


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _is_loop(section: _Tag) -> bool:
    """A section with no placeholder inside, or with its own, is an "if", even when its value is a list."""
    inside = {node.name for node in section.body if isinstance(node, _Tag)}
    return section.sign == "#" and bool(inside) and section.name not in inside


def _plain(value: Any) -> Any:
    return value if isinstance(value, str) else json.loads(json.dumps(value, default=jsonable))


def _look_up(name: str, scopes: list[Any]) -> Any:
    if name == ".":
        return scopes[-1]
    keys = tuple(name.split("."))
    found = (descend(scope, keys) for scope in reversed(scopes) if isinstance(scope, dict))
    return next((value for value in found if value is not MISSING), MISSING)


def _variables(nodes: list[str | _Tag], *, in_section: bool = False) -> Iterator[tuple[str, bool]]:
    for node in nodes:
        if isinstance(node, _Tag) and node.name != ".":
            # Inside a section a name may belong to the section's items, so it cannot be required of the record.
            has_else = any(isinstance(each, _Tag) and (each.sign, each.name) == ("^", node.name) for each in nodes)
            is_required = not node.sign or (_is_loop(node) and not has_else)
            yield node.name.partition(".")[0], is_required and not in_section
            yield from _variables(node.body, in_section=True)


def _parse(template: str) -> list[str | _Tag]:
    open_tags, position = [_Tag("#", "")], 0
    for match in _MUSTACHE.finditer(template):
        open_tags[-1].body.append(_literal(template[position : match.start()]))
        position, inside = match.end(), match[match.lastgroup or 0].strip()
        sign, name = (inside[0], inside[1:].strip()) if inside[:1] in tuple("#^/!&") else ("", inside)
        if sign == "!":
            continue
        if not _NAME.fullmatch(name):
            raise UsageError(f"{match[0].strip()} is not a placeholder: use a name, a section or a comment")
        if sign == "/":
            if open_tags.pop().name != name:
                raise UsageError(f"{match[0].strip()} closes a section that is not open")
            continue
        tag = _Tag(sign.strip("&"), name)
        open_tags[-1].body.append(tag)
        if tag.sign:
            open_tags.append(tag)
        if len(open_tags) > MAX_NESTING:
            raise UsageError(f"sections are nested more than {MAX_NESTING} deep")
    if len(open_tags) > 1:
        raise UsageError(f"the section {{{{{open_tags[-1].sign}{open_tags[-1].name}}}}} is never closed")
    return [*open_tags[0].body, _literal(template[position:])]


def _literal(text: str) -> str:
    if unclosed := re.search(r"\{\{\s*[\w#^/][^\n]{0,20}", text):
        raise UsageError(f"the placeholder at {unclosed[0]!r} is never closed")
    return text
