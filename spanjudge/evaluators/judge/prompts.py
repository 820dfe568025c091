"""The text that a judge is sent: what is left out of it, and how many tokens it can be."""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from spanjudge.text import well_formed

Messages = Sequence[Mapping[str, str]]

CHAT_TEMPLATE_TOKENS = 128

_BASE64 = r"[A-Za-z0-9+/_-]"
_A_LINE_OF_IT = r"(?=[A-Za-z0-9+/_\\-]{60})"
_ENCODED_FILE = re.compile(
    # A data URL may be wrapped in lines, and escaped for JSON once or more.
    rf"data:(?P<type>[\w.+-]{{1,40}}\\*/[\w.+-]{{1,80}})?(?:;[\w.=-]{{1,40}}){{0,4}};base64,"
    rf"{_A_LINE_OF_IT}(?:{_BASE64}++|\\+/|(?:\r?\n|(?:\\+r)?\\+n){_A_LINE_OF_IT})++=*"
    rf"|(?<!{_BASE64}){_BASE64}{{4096,}}+=*"
)
_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
# The longest pieces that tokenizers make one token of, on average. A word takes the character before it along.
_LONGEST_TOKEN = re.compile(rf"[{_IDEOGRAPHS}]{{1,3}}|[\W_]?[^\W\d_{_IDEOGRAPHS}]{{1,16}}|\d{{1,3}}|(?:[^\w\s]|_)+")


def sendable(text: str) -> str:
    """Well-formed text, with a note in place of each file in base64, which a model would be paid for and not read."""
    return _ENCODED_FILE.sub(_note, well_formed(text))


def _note(file: re.Match[str]) -> str:
    text = file[0]
    if not text.startswith("data:") and not all(re.search(kind, text) for kind in ("[a-z]", "[A-Z]", "[0-9]")):
        return text  # such as a gene or a rule of dashes
    kind = (file["type"] or "binary").replace("\\", "")
    return f"[{kind} data left out, {len(text):,} characters]"


def size_of(messages: Messages) -> int:
    """Bytes, with room for the tokens that frame each message."""
    return sum(len(message["content"].encode(errors="replace")) + 16 for message in messages)


def max_tokens_in(body: Mapping[str, Any]) -> int:
    """A bound on a request's prompt tokens. No token is shorter than a byte, and a schema or a tool is billed too."""
    text = json.dumps(body, ensure_ascii=False)
    forms = (text, unicodedata.normalize("NFKC", text))  # Some tokenizers spell ligatures out first.
    return max(len(form.encode(errors="replace")) for form in forms) + CHAT_TEMPLATE_TOKENS


def was_cut(messages: Messages, prompt_tokens: int) -> bool:
    """Whether the server counted fewer tokens than any tokenizer could. No context is under 1,024 tokens.

    A count at a power of two, where contexts end, gets no benefit of the doubt.
    """
    is_round = any(abs(prompt_tokens - 2**power) <= 4 for power in range(10, 21))
    if not is_round and (prompt_tokens < 1_024 or size_of(messages) < 5 * prompt_tokens):
        return False
    fewest = sum(len(_LONGEST_TOKEN.findall(message["content"])) for message in messages)
    return prompt_tokens < fewest * (0.97 if is_round else 0.8)
