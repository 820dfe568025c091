"""Reads a conversation's history once, though an agent sends all of it again with each call."""

from typing import Any

import msgspec

from spanjudge.collector.conventions.fields import Message
from spanjudge.collector.conventions.messages import read_listed_messages, read_messages
from spanjudge.collector.conventions.values import structure

SHORTEST_CHARS = 1_000
KEPT_CHARS = 4 << 20
MAX_NEW_MESSAGES = 8  # since the last call: a reply, and the results of its tools
_TAIL_CHARS = 64

_json = msgspec.json.Encoder().encode


class SharedMessages(list[Message]):
    """Messages that later calls share, so they must not be changed."""

    __slots__ = ("json", "quoted", "text")
    text: str  # as it was sent
    quoted: msgspec.Raw  # that text as a JSON string, as it is stored among the attributes
    json: bytes  # the messages as they are stored


class HistoryReader:
    """Gives what `read_listed_messages` does. Threads that share it can at worst make it forget."""

    def __init__(self) -> None:
        self._latest: dict[tuple[int, str], SharedMessages] = {}  # of each conversation, by its length and its end
        self._chars = self._last_end = 0

    def read(self, value: Any) -> list[Message] | None:
        if (
            type(value) is not str
            or not SHORTEST_CHARS <= len(value) <= KEPT_CHARS
            or value[:3] + value[-2:] != '[{"}]'
        ):
            return read_listed_messages(value)
        earlier = self._take(value, self._last_end) or self._take_earlier(value)
        if earlier is not None and (new := _listed(f"[{(added := value[len(earlier.text) - 1 :])[1:]}")):
            history = SharedMessages(earlier + new)
            history.json = b",".join([memoryview(earlier.json)[:-1], _json(new)[1:]])
            history.quoted = msgspec.Raw(b"".join([memoryview(earlier.quoted)[:-2], _json(added)[1:]]))
        elif messages := read_listed_messages(value):
            history = SharedMessages(messages)
            history.json, history.quoted = _json(messages), msgspec.Raw(_json(value))
        else:
            return None
        if self._chars > KEPT_CHARS:
            self._latest, self._chars = {}, 0
        history.text = value
        self._last_end = end = len(value) - 1
        self._latest[end, value[end - _TAIL_CHARS : end]] = history
        self._chars += end
        return history

    def _take_earlier(self, text: str) -> SharedMessages | None:
        """The known history that this one continues. Its messages are found by how the first of them starts."""
        opening, end = text[1 : text.find(":", 0, _TAIL_CHARS)], len(text)
        for _ in range(MAX_NEW_MESSAGES):
            if (start := text.rfind(opening, 2, end)) < 0:
                break
            if earlier := self._take(text, end := text.rfind(",", 0, start)):
                return earlier
        return None

    def _take(self, text: str, end: int) -> SharedMessages | None:
        """The known history whose closing bracket is where this text has a comma."""
        if text[end : end + 1] != "," or not (earlier := self._latest.pop((end, text[end - _TAIL_CHARS : end]), None)):
            return None
        self._chars -= end
        return earlier if text.startswith(earlier.text[:-1]) else None


def _listed(text: str) -> list[Message] | None:
    items = structure(text)
    return read_messages(items) if type(items) is list and items and type(items[0]) is dict else None
