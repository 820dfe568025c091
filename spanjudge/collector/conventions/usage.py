"""Read token counts from a usage object, in any provider's shape, and reconcile them with those in attributes."""

import re
from typing import Any, NamedTuple

from spanjudge.collector.conventions.values import Attributes, as_dict, as_list, count, first, word
from spanjudge.prices import SHARES

_PROMPT_KEYS = (
    *("prompt_tokens", "input_tokens", "promptTokens", "inputTokens"),
    *("prompt_token_count", "promptTokenCount"),
)
_COMPLETION_KEYS = (
    *("completion_tokens", "output_tokens", "completionTokens", "outputTokens"),
    *("candidates_token_count", "candidatesTokenCount"),
)
_TOTAL_KEYS = ("total_tokens", "totalTokens", "total_token_count", "totalTokenCount", "total")
# Anthropic's and Bedrock's, which are not part of their count of input tokens.
_READ_APART = ("cache_read_input_tokens", "cacheReadInputTokens", "cacheReadInputTokenCount")
_WRITTEN_APART = ("cache_creation_input_tokens", "cacheWriteInputTokens", "cacheWriteInputTokenCount")
_CACHED_KEYS = (
    *("cached_tokens", "cache_read", *_READ_APART, "input_cached_tokens", "input_cache_read"),
    *("cached_content_token_count", "cachedContentTokenCount", "cachedContentTokens"),
)
_CACHE_WRITE_KEYS = (*_WRITTEN_APART, "cache_creation", "cache_write_tokens", "input_cache_creation")
# OpenAI details each side in an object, and Gemini in a list of modalities. The names are as in `prices.SHARES`.
_DETAIL_KEYS = {
    "input_{}": ("prompt_tokens_details", "input_tokens_details", "input_token_details", "promptTokensDetails"),
    "output_{}": (
        *("completion_tokens_details", "output_tokens_details", "output_token_details"),
        *("candidates_tokens_details", "candidatesTokensDetails"),
    ),
    "cache_{}_read": ("cached_tokens_details", "cache_tokens_details", "cacheTokensDetails"),
}
_SHARE_OF_DETAILS = {key: name for name, keys in _DETAIL_KEYS.items() for key in keys}
_MEDIA = {key: medium for medium in ("audio", "image", "video") for key in (medium, f"{medium}_tokens", medium.upper())}
# Langfuse has them beside the totals.
_FLAT_SHARES = {
    f"{share}{ending}": share for share in SHARES for ending in ("", "_tokens") if share != "cache_write_1h"
}
_WRITTEN_FOR = [
    (f"ephemeral_{ttl}_input_tokens", f"input_cache_creation_{ttl}", f"input_ephemeral_{ttl}_input_tokens")
    for ttl in ("5m", "1h")
]
_SIGNS_OF_SHARES = ("ephemeral_1h", "cacheReadInputToken", "cacheWriteInputToken", '"AUDIO"', '"IMAGE"', '"thoughts')
_THINKS_APART = re.compile(r"gemini|grok", re.I)


class Usage(NamedTuple):
    """Once `reconciled`, `prompt` includes `cached` and `cache_write`, and `completion` includes reasoning."""

    prompt: int | None
    completion: int | None
    cached: int
    cache_write: int
    total: int | None
    shares: dict[str, int]  # of the counts above, those that have a price of their own


def read_usage(value: Any) -> Usage | None:
    """Read a usage object. None if it counts no tokens."""
    if not (usage := as_dict(value)):
        return None
    details = as_dict(first(usage, _DETAIL_KEYS["input_{}"])) | usage
    prompt, completion = count(first(usage, _PROMPT_KEYS)), count(first(usage, _COMPLETION_KEYS))
    total, cached = count(first(usage, _TOTAL_KEYS)), _count(details, *_CACHED_KEYS)
    written, (briefly, for_an_hour) = _count(details, *_CACHE_WRITE_KEYS), _writes_by_lifetime(details)
    if "input" in usage or "output" in usage:
        prompt, completion = _sum_of(usage, "input"), _sum_of(usage, "output")
        written += briefly + for_an_hour
    else:
        written = max(written, briefly + for_an_hour)
        is_apart = first(usage, _READ_APART + _WRITTEN_APART) is not None
        if prompt is not None and is_apart and total in (None, prompt + cached + written + (completion or 0)):
            prompt = count(prompt + cached + written)
    # Gemini counts these apart.
    if thoughts := _count(usage, "thoughts_token_count", "thoughtsTokenCount"):
        completion = count((completion or 0) + thoughts)
    if of_tools := _count(usage, "tool_use_prompt_token_count", "toolUsePromptTokenCount"):
        prompt = count((prompt or 0) + of_tools)
    if prompt is None and completion is None:
        return None
    shares = _media_shares(details) | ({"cache_write_1h": for_an_hour} if for_an_hour else {})
    return Usage(prompt, completion, cached, written, total, shares)


def usage_of_response(response: Attributes) -> Usage | None:
    """The usage that a provider's response states."""
    return read_usage(first(response, ("usage", "usage_metadata", "usageMetadata")))


def may_detail_usage(response: Any) -> bool:
    """Whether a raw response is worth parsing for counts that libraries leave out of their attributes."""
    return type(response) is str and response.startswith("{") and any(map(response.__contains__, _SIGNS_OF_SHARES))


def reconciled(stated: Usage, raw: Usage | None, model: str, reasoning: int) -> Usage:
    """The counts in a span's attributes, completed by its usage object and by what their total shows is missing."""
    prompt, completion, cached, written, total, shares = stated
    if raw:
        prompt = raw.prompt if prompt is None else prompt
        completion = raw.completion if completion is None else completion
        cached, written, shares = cached or raw.cached, written or raw.cache_write, {**raw.shares, **shares}
        total = max(total or 0, raw.total or (raw.prompt or 0) + (raw.completion or 0))
    if prompt is None:
        return Usage(prompt, completion, cached, written, total, shares)
    missing, in_cache = (total or 0) - prompt - (completion or 0), cached + written
    if in_cache and (in_cache > prompt or in_cache == missing):  # so they were counted apart
        prompt, missing = count(prompt + in_cache), missing - in_cache
    if missing > 0 and (missing == reasoning or _THINKS_APART.search(model)):
        completion = count((completion or 0) + missing)
    elif completion is not None and reasoning > completion:
        completion = count(completion + reasoning)
    return Usage(prompt, completion, cached, written, total, shares)


def _count(fields: Attributes, *keys: str) -> int:
    return 0 if fields.keys().isdisjoint(keys) else count(first(fields, keys)) or 0


def _writes_by_lifetime(details: Attributes) -> tuple[int, int]:
    """Cache writes for five minutes and for an hour, as Bedrock, Anthropic and Langfuse split them."""
    if listed := details.get("cacheDetails"):
        by_ttl = {word(part.get("ttl")): _count(part, "inputTokens") for part in map(as_dict, as_list(listed))}
        return by_ttl.get("5m", 0), by_ttl.get("1h", 0)
    split = held if type(held := details.get("cache_creation")) is dict else details
    return _count(split, *_WRITTEN_FOR[0]), _count(split, *_WRITTEN_FOR[1])


def _media_shares(details: Attributes) -> dict[str, int]:
    shares = {}
    for key, held in details.items():
        if key in _FLAT_SHARES:
            shares[_FLAT_SHARES[key]] = held
        elif key in _SHARE_OF_DETAILS:
            if type(held) is list:
                parts = map(as_dict, held)
                held = {word(part.get("modality")): first(part, ("tokenCount", "token_count")) for part in parts}
            named = _SHARE_OF_DETAILS[key].format
            shares |= {named(_MEDIA[name]): size for name, size in as_dict(held).items() if size and name in _MEDIA}
    return {name: size for name, stated in shares.items() if (size := count(stated))}


def _sum_of(usage: Attributes, side: str) -> int | None:
    """Langfuse splits each side into shares that do not overlap: `input`, `input_cached_tokens` and so on."""
    if count(usage.get(side)) is None:
        return None
    return count(sum(count(share) or 0 for key, share in usage.items() if side in key and key != f"{side}_tokens"))
