"""Read token counts from a usage object, in any provider's shape."""

from typing import Any, NamedTuple

from spanjudge.collector.conventions.values import Attributes, as_dict, count, first

_PROMPT_KEYS = (
    "prompt_tokens",
    "input_tokens",
    "promptTokens",
    "inputTokens",
    "prompt_token_count",
    "promptTokenCount",
)
_COMPLETION_KEYS = (
    *("completion_tokens", "output_tokens", "completionTokens", "outputTokens"),
    *("candidates_token_count", "candidatesTokenCount"),
)
_CACHED_KEYS = (
    *("cached_tokens", "cache_read", "cache_read_input_tokens", "input_cached_tokens", "input_cache_read"),
    *("cached_content_token_count", "cachedContentTokenCount"),
)
_CACHE_WRITE_KEYS = ("cache_creation_input_tokens", "cache_creation", "cache_write_tokens", "input_cache_creation")
_DETAIL_KEYS = ("prompt_tokens_details", "input_tokens_details", "input_token_details")


class Usage(NamedTuple):
    """`prompt` includes `cached` and `cache_write`, and `completion` includes reasoning."""

    prompt: int | None
    completion: int | None
    cached: int
    cache_write: int


def read_usage(value: Any) -> Usage | None:
    """Read a usage object. None if it counts no tokens."""
    usage = as_dict(value)
    details = as_dict(first(usage, _DETAIL_KEYS)) | usage
    cached, cache_write = count(first(details, _CACHED_KEYS)) or 0, count(first(details, _CACHE_WRITE_KEYS)) or 0
    prompt, completion = count(first(usage, _PROMPT_KEYS)), count(first(usage, _COMPLETION_KEYS))
    if "input" in usage or "output" in usage:
        prompt, completion = _sum_of(usage, "input"), _sum_of(usage, "output")
    elif prompt is not None and "cache_read_input_tokens" in usage and "total_tokens" not in usage:
        prompt = count(prompt + cached + cache_write)  # Anthropic counts these apart
    if completion is not None and (thoughts := count(first(usage, ("thoughts_token_count", "thoughtsTokenCount")))):
        completion = count(completion + thoughts)  # and Gemini these
    return None if prompt is None and completion is None else Usage(prompt, completion, cached, cache_write)


def usage_of_response(response: Attributes) -> Usage | None:
    """The usage that a provider's response states."""
    return read_usage(first(response, ("usage", "usage_metadata", "usageMetadata")))


def _sum_of(usage: Attributes, side: str) -> int | None:
    """Langfuse splits each side into shares that do not overlap: `input`, `input_cached_tokens` and so on."""
    if count(usage.get(side)) is None:
        return None
    return count(sum(count(share) or 0 for key, share in usage.items() if side in key and key != f"{side}_tokens"))
