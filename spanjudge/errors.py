"""The errors that are a user's to fix. The command line prints them without a traceback."""

import os
from collections.abc import Iterable
from difflib import get_close_matches

__all__ = ["SpanjudgeError", "UsageError"]


class SpanjudgeError(Exception):
    """Something could not be done. The message says what, where, and what to do. Exit code 1."""


class UsageError(SpanjudgeError, ValueError):
    """A bad argument, config, filter or query. Exit code 2."""


class QueryError(UsageError):
    """The SQL is wrong."""


class NotFound(SpanjudgeError):
    """Nothing stored has that id."""


class UnknownName(NotFound, UsageError):
    """A monitor, dataset or experiment was asked for by a name that none has."""


class Conflict(SpanjudgeError):
    """The change would overwrite one that its maker has not seen, so nothing was done."""


class TooFewResults(SpanjudgeError):
    """Nothing could be told from chance."""


class StorageUnavailable(SpanjudgeError):
    """Nothing can be stored just now, and trying again later may work."""


def require_posix(what: str, instead: str) -> None:
    if not hasattr(os, "fork"):
        raise UsageError(f"{what} needs Linux or macOS. On Windows, {instead}, or run spanjudge in WSL")


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known name that was most likely meant, if any is close."""
    return next(iter(get_close_matches(word.lower(), list(known), n=1)), None)


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else all of them."""
    known = sorted(known)
    if meant := nearest(word, known):
        return f"; did you mean {meant!r}?"
    return f"; choose from {', '.join(known)}" if known else ""
