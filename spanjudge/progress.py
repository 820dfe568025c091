"""Lets slow work say what it is doing, to whoever waits for it. A server's worker passes that on to the front."""

from collections.abc import Callable
from contextvars import ContextVar

listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


def stage(words: str) -> None:
    if tell := listener.get():
        tell(words)
