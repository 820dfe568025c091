"""The errors that are a user's to fix. The command line prints them without a traceback."""

__all__ = ["SpanjudgeError", "UsageError"]


class SpanjudgeError(Exception):
    """Something could not be done. The message says what, where, and what to do. Exit code 1."""


class UsageError(SpanjudgeError, ValueError):
    """A bad argument, config, filter or query. Exit code 2."""
