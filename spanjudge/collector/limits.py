"""What one request may be, and the errors for one that is not. Sending it again would not help."""

from spanjudge.errors import SpanjudgeError

MAX_REQUEST_BYTES = 64 << 20  # after inflation
MAX_NESTING = 31  # of lists and maps in one value: the most that protobuf's parser takes


class BadRequest(SpanjudgeError):
    """The bytes are not an OTLP request."""


class TooLarge(BadRequest):
    """The request is past a limit of size."""
