"""Keeps what the `redact` rules match out of the server's log, where an error's message may quote anything."""

import logging
from pathlib import Path

from spanjudge.errors import StorageUnavailable
from spanjudge.privacy.policy import EVERY_RULE, policy_at
from spanjudge.privacy.redaction import redactor


class RedactingFormatter(logging.Formatter):
    def __init__(self, data: Path, line_format: str, time_format: str) -> None:
        super().__init__(line_format, time_format)
        self._data = data.expanduser()

    def format(self, record: logging.LogRecord) -> str:
        try:
            redaction = policy_at(self._data).redaction
        except (StorageUnavailable, OSError):  # the line may be the one that says so
            redaction = EVERY_RULE
        line = super().format(record)
        return redactor(redaction)(line) if redaction else line
