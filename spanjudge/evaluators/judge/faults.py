"""What a failed request means, whichever provider worded it."""

import json
import math
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from enum import StrEnum
from typing import Any

from spanjudge.evaluators.result import EvaluationError
from spanjudge.text import well_formed

MAX_MESSAGE_CHARS = 400
ECHO_CHARS = 20


class Cause(StrEnum):
    """Each value begins the error that users see."""

    SETUP = "not set up"
    KEY = "key refused"
    QUOTA = "no quota"
    NOT_FOUND = "model or address not found"
    RATE_LIMIT = "rate limited"
    UNREACHABLE = "unreachable"
    SERVER = "server error"
    TIMEOUT = "timed out"
    FILTERED = "content filter"
    TOO_LONG = "prompt too long"
    REJECTED = "request rejected"
    REFUSED = "refusal"
    TRUNCATED = "truncated"
    INVALID = "invalid reply"


TRANSIENT = (Cause.SERVER, Cause.TIMEOUT)


@dataclass
class Fault(Exception):
    cause: Cause
    message: str
    reply: str | None = None
    status: int | None = None
    param: str | None = None
    retry_after_s: float | None = None

    def __str__(self) -> str:
        return well_formed(f"{self.cause}: {self.message}")

    @property
    def is_about_the_record(self) -> bool:
        """Whether that is plain from the reply alone. For the other causes, other requests must show it."""
        return self.cause in (Cause.FILTERED, Cause.TOO_LONG, Cause.REFUSED, Cause.TRUNCATED, Cause.INVALID)

    def retryable(self) -> EvaluationError:
        return EvaluationError(str(self), retryable=True, metadata={"reply": self.reply})

    def hide_echo_of(self, body: Mapping[str, Any]) -> None:
        """End the message where it begins to quote the request's text, since messages reach logs."""
        if self.status is None:
            return
        text = "\n".join(body.get("input") or [message["content"] for message in body["messages"]])
        spellings = [" ".join(text.split()), json.dumps(text), json.dumps(text, ensure_ascii=False)]
        for start in range(len(self.message) - ECHO_CHARS + 1):
            if any(self.message[start : start + ECHO_CHARS] in spelling for spelling in spellings):
                self.message = f"{self.message[:start]}[the prompt]"
                return

    def first_named(self, settings: Iterable[str]) -> str | None:
        """The setting that the error is about. The first counts, since an error may go on to quote the request."""
        said = f"{self.param or ''} {self.message} {self.reply}"
        patterns = {name: _SPELLINGS.get(name) or rf"\b{re.escape(name).replace('_', '[_. ]?')}\b" for name in settings}
        found = ((re.search(pattern, said, re.IGNORECASE), name) for name, pattern in patterns.items())
        return min(((match.start(), name) for match, name in found if match), default=(0, None))[1]


_SPELLINGS = {
    "response_format": r"response.format|json.?(schema|object|mode)|structured.output|grammar",
    "max_tokens": r"max_?(completion|output|new)?_?tokens",
}
_QUOTA = re.compile(r"insufficient_quota|credit.balance|billing_not_active|(spend|usage)_limit_exceeded")
_FILTERED = re.compile(r"content_filter|content_policy_violation|invalid_prompt")
_TOO_LONG = re.compile(
    r"context.(length|size|window)|(prompt|input) is too long|request too large|maximum model length"
    r"|exceeds the maximum number of tokens|string_above_max_length"
)
_BAD_KEY = re.compile(r"api.key.(not.valid|invalid)|invalid.api.key")


def read_fault(status: int, headers: Mapping[str, str], body: str) -> Fault:
    """Name an error reply. One that came with status 200 is taken for a server error unless it says otherwise."""
    error = _error_object(body)
    message = " ".join(str(error.get("message") or body).split())[:MAX_MESSAGE_CHARS]
    wording = f"{error.get('code')} {error.get('type')} {message}".lower()
    effective = code if status == 200 and isinstance(code := error.get("code"), int) else status
    if effective == 402 or _QUOTA.search(wording):
        cause = Cause.QUOTA
    elif effective == 429:
        cause = Cause.TOO_LONG if "request too large" in wording else Cause.RATE_LIMIT
    elif _FILTERED.search(wording):
        cause = Cause.FILTERED
    elif effective == 413 or _TOO_LONG.search(wording):
        cause = Cause.TOO_LONG
    elif "output limit was reached" in wording:  # OpenAI, when reasoning has used up the bound
        cause = Cause.TRUNCATED
    elif effective in (401, 403) or _BAD_KEY.search(wording):
        cause = Cause.KEY
    elif effective in (404, 405) or 300 <= effective < 400:
        cause = Cause.NOT_FOUND
    elif effective in (500, 501) and re.search(_SPELLINGS["response_format"], wording):
        cause = Cause.REJECTED
    elif effective in (200, 408, 409) or effective >= 500:
        cause = Cause.SERVER
    else:
        cause = Cause.REJECTED
    param, wait_s = error.get("param"), retry_after(headers)
    if wait_s is None and (delay := re.search(r'"retryDelay":\s*"(\d{1,9}(?:\.\d+)?)s"', body)):  # Gemini's form.
        wait_s = float(delay[1])
    return Fault(cause, f"HTTP {status}: {message}", body, status, str(param) if param else None, wait_s)


def _error_object(body: str) -> dict[str, object]:
    try:
        parsed = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    if isinstance(parsed, list) and parsed:  # Gemini's form.
        parsed = parsed[0]
    error = parsed.get("error", parsed) if isinstance(parsed, dict) else parsed
    return error if isinstance(error, dict) else {"message": error}


def retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) * unit_s) < math.inf:
                return seconds
    with suppress(KeyError, ValueError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
