"""What a failed request means, whichever provider worded it."""

import json
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from enum import StrEnum

MAX_MESSAGE_CHARS = 400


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


@dataclass
class Fault(Exception):
    cause: Cause
    message: str
    reply: str | None = None
    status: int | None = None
    param: str | None = None
    retry_after_s: float | None = None

    def __str__(self) -> str:
        return f"{self.cause}: {self.message}"


ABOUT_FORMAT = re.compile(r"response.format|json.?(schema|object|mode)|structured.output|grammar", re.IGNORECASE)
_QUOTA = re.compile(r"insufficient_quota|credit.balance|billing_not_active|(spend|usage)_limit_exceeded")
_FILTERED = re.compile(r"content_filter|content.policy|content management policy|moderation|invalid_prompt")
_TOO_LONG = re.compile(
    r"context.(length|size|window)|(prompt|input) is too long|too many tokens|request too large|maximum model length"
    r"|exceeds the maximum number of tokens|string_above_max_length"
)
_BAD_KEY = re.compile(r"api.key.(not.valid|invalid)|invalid.api.key")


def read_fault(status: int, headers: Mapping[str, str], body: str) -> Fault:
    """Classify an error reply. One that came with status 200 is taken for a server error unless it says otherwise."""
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
    elif effective in (401, 403) or _BAD_KEY.search(wording):
        cause = Cause.KEY
    elif effective in (404, 405) or 300 <= effective < 400:
        cause = Cause.NOT_FOUND
    elif effective in (500, 501) and ABOUT_FORMAT.search(wording):
        cause = Cause.REJECTED
    elif effective in (200, 408, 409) or effective >= 500:
        cause = Cause.SERVER
    else:
        cause = Cause.REJECTED
    param = error.get("param")
    return Fault(cause, f"HTTP {status}: {message}", body, status, str(param) if param else None, retry_after(headers))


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
