"""What one request may be, and the errors for one that is not. Sending it again would not help."""

import os

from spanjudge.errors import SpanjudgeError, UsageError

MAX_REQUEST_BYTES = 64 << 20  # after inflation
MAX_NESTING = 31  # of lists and maps in one value: the most that protobuf's parser takes
MAX_REPEATED_BYTES = 256 << 20  # of resources and scopes, which are sent once but stored with each span

# An empty part (a span, an attribute, a value) is 2 bytes sent and up to 200 decoded. Past this many parts, a request
# must have the bytes that real parts take.
FREE_PARTS = 1_000_000

TOO_DEEP = f"a value is nested more than {MAX_NESTING} levels deep"
TOO_MANY_PARTS = f"the request has more than {FREE_PARTS:,} nearly empty parts; send smaller batches"

DECODERS_VARIABLE = "SPANJUDGE_DECODERS"
MAX_DECODERS = 16  # a full inbox has a batch for each


class BadRequest(SpanjudgeError):
    """The bytes are not an OTLP request."""


class TooLarge(BadRequest):
    """The request is past a limit of size."""


def fixed_decoders() -> int | None:
    """The size of the writer's pool, if it is not to follow the backlog."""
    given = os.environ.get(DECODERS_VARIABLE, "").strip()
    if given and given not in map(str, range(MAX_DECODERS + 1)):
        raise UsageError(f"{DECODERS_VARIABLE} must be a whole number from 0 to {MAX_DECODERS}, not {given!r:.40}")
    return int(given) if given else None
