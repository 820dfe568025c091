"""Stored text in the form that reads best: JSON decoded and folded, and Markdown rendered with nothing loaded."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup, escape

from spanjudge.text import well_formed
from spanjudge.web.pages import formats
from spanjudge.web.pages.images import without_files

PART_CHARS = 200_000  # what one "Read on" brings
MAX_MARKDOWN_CHARS = 50_000  # the parser takes about a millisecond for each thousand
MAX_DEPTH = 40
OPEN_LEVELS = 2
OPEN_MEMBERS = 20

_JSON_START = re.compile(r'[\s\[]*[\[{]\s*"')
_MARKDOWN_SIGNS = re.compile(r"(?m)\*\*|`|\]\(|~~|^ {0,3}(?:#{1,6} |[-*+] |\d+[.)] |>|\|)|\*\w[^*\n]{0,80}\*")


@dataclass(frozen=True)
class Reading:
    raw: str
    rich: Markup | None  # None if it would say the same
    style: str  # "json", "code", "markdown" or none
    more_chars: int


class _Number(str):
    """As it was written. A float would round a long id."""


class _Members(list[tuple[str, Any]]):
    """An object's, even those that repeat a key."""


def whole_text(value: object) -> str:
    return without_files(formats.text(value))


def reading(value: object, most: int) -> Reading:
    """The first `most` characters of a text, or of any other value as JSON."""
    whole = whole_text(value)
    raw, rich = whole[:most], None
    decoded = _decoded(whole) if len(whole) <= most else None
    style = "code" if not isinstance(value, str) or decoded is not None or _JSON_START.match(raw) else ""
    if isinstance(decoded, list) and decoded:
        rich, style = Markup(_tree(decoded, "", 0)), "json"
    elif style and (plain := formats.unescaped(raw)) != raw:
        rich = escape(plain)
    elif not style and len(raw) <= MAX_MARKDOWN_CHARS and _MARKDOWN_SIGNS.search(raw):
        rich, style = Markup(_markdown.render(raw)), "markdown"
    return Reading(raw, rich, style, len(whole) - len(raw))


def below(address: str | None, *keys: object) -> str | None:
    """The address of a part of the value at an address, if that has one."""
    return address and f"{address}&{urlencode({'path': keys}, doseq=True)}"


def _decoded(text: str) -> object:
    if text.lstrip()[:1] not in ("{", "[", '"'):
        return None
    try:
        numbers: Any = dict.fromkeys(("parse_int", "parse_float", "parse_constant"), _Number)
        return json.loads(text, object_pairs_hook=_Members, **numbers)
    except (ValueError, RecursionError):
        return None


def _tree(value: object, key: str, depth: int) -> str:
    """HTML, given that of the value's key. A string that holds JSON is decoded too."""
    if type(value) is str and isinstance(inner := _decoded(value), list):
        value = inner
    if not isinstance(value, list) or not value:
        return f"<div>{key}{_leaf(value)}</div>"
    if depth >= MAX_DEPTH:
        return f'<div>{key}<span class="muted">deeper levels are in the raw view</span></div>'
    is_object = isinstance(value, _Members)
    pairs = value if is_object else enumerate(value)
    members = "".join(_tree(each, f'<bdi class="name">{_text(name)}</bdi>: ', depth + 1) for name, each in pairs)
    if not depth:
        return members
    size = f"{{{len(value)}}}" if is_object else f"[{len(value)}]"
    state = " open" if depth <= OPEN_LEVELS and len(value) <= OPEN_MEMBERS else ""
    summary = f'<summary><span>{key}<span class="muted">{size}</span></span></summary>'
    return f"<details{state}>{summary}<div>{members}</div></details>"


def _leaf(value: object) -> str:
    if type(value) is str:
        return f'"<bdi>{_text(value)}</bdi>"'
    written = "{}" if isinstance(value, _Members) else value if isinstance(value, _Number) else json.dumps(value)
    return f'<span class="literal">{written}</span>'


def _text(value: object) -> str:
    return escape(well_formed(str(value)))


def _link(address: object) -> str:
    return f'<a href="{escape(address)}" target="_blank" rel="noopener noreferrer nofollow">'


def _image(renderer: Any, tokens: Sequence[Token], index: int, *_: object) -> str:
    """Loading an image would tell its host who read the trace, and whatever a model put into the address."""
    source, words = str(tokens[index].attrs["src"]), escape(tokens[index].content)
    if source.startswith("data:"):
        return f'<span class="muted">[image: {words}]</span>'
    return f"{_link(source)}[image, not loaded: {words or escape(source)}]</a>"


def _link_open(renderer: Any, tokens: Sequence[Token], index: int, *_: object) -> str:
    """A link without words could be neither seen nor named, so it shows its address."""
    address = tokens[index].attrs["href"]
    return _link(address) + str(escape(address) if tokens[index + 1].type == "link_close" else "")


def _block_open(renderer: Any, tokens: Sequence[Token], index: int, *_: object) -> str:
    """With a direction of its own, and without the alignment, which is an inline style."""
    return f'<{tokens[index].tag} dir="auto">'


# This preset leaves HTML as text, and refuses links to scripts and files.
_markdown = MarkdownIt("js-default", {"breaks": True})
_markdown.add_render_rule("image", _image)
_markdown.add_render_rule("link_open", _link_open)
for _kind in ("td", "th", "bullet_list", "blockquote"):
    _markdown.add_render_rule(f"{_kind}_open", _block_open)
