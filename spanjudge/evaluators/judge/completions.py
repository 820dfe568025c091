"""What a reply with status 200 holds: an error after all, an incomplete answer, or text, and its token counts."""

import json
import re
from typing import Any, NamedTuple

from spanjudge.evaluators.judge.faults import Cause, Fault, read_fault
from spanjudge.evaluators.judge.prompts import Messages, was_cut
from spanjudge.evaluators.values import descend
from spanjudge.text import well_formed

CHAT_PATH = "/chat/completions"

# Finish reasons. Servers have many words for a normal end, so only those known to be bad are faults.
_FAILED = re.compile(r"error|abort|cancel|insufficient_system_resource", re.IGNORECASE)
_FILTERED = re.compile(r"filter|safety|prohibited|blocklist|recitation|spii|sensitive|guardrail", re.IGNORECASE)
_CUT = re.compile(r"length|max_(output_)?tokens|context_window", re.IGNORECASE)


class TokenCounts(NamedTuple):
    """The prompt's count includes those read from the provider's cache and written to it. 0 means none is stated."""

    prompt: int
    completion: int
    cached: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0


def require_completion(reply: dict[str, Any]) -> None:
    """A gateway that has sent status 200 can report its provider's failure only in the body."""
    choices = reply.get("choices")
    if not (isinstance(choices, list) and choices and isinstance(choice := choices[0], dict)):
        raise read_fault(200, {}, json.dumps(reply, ensure_ascii=False))
    if choice.get("error"):
        raise read_fault(200, {}, json.dumps(choice, ensure_ascii=False))
    if _FAILED.search(finish := str(choice.get("finish_reason"))):
        raise Fault(Cause.SERVER, f"the reply ended with {finish[:80]!r}", json.dumps(reply), 200)


def completed_text(reply: dict[str, Any], messages: Messages) -> str:
    """The text of a complete reply to the whole prompt."""
    choice = reply["choices"][0]
    try:
        message, finish = choice.get("message") or {}, str(choice.get("finish_reason"))
        content, refusal = message.get("content") or "", message.get("refusal")
        parts = content if isinstance(content, list) else [{"text": content}]
        text = well_formed("".join(part.get("text", "") for part in parts if not _is_reasoning(part)))
    except (TypeError, AttributeError):
        raise Fault(Cause.INVALID, "it is not a chat completion", json.dumps(reply)) from None
    if refusal or finish == "refusal":
        raise Fault(Cause.REFUSED, f"the model declined: {str(refusal or text)[:200]}", str(refusal or text))
    if _FILTERED.search(finish):
        raise Fault(Cause.FILTERED, "the provider withheld the reply", text)
    if was_cut(messages, prompt_tokens := token_counts(reply).prompt):
        problem = f"the server read only {prompt_tokens} tokens of it: raise the model's context size"
        raise Fault(Cause.TOO_LONG, problem, text)
    if _CUT.search(finish):
        raise Fault(Cause.TRUNCATED, "the reply hit the token limit", text)
    return text


def token_counts(reply: dict[str, Any]) -> TokenCounts:
    """The counts in OpenAI's form, with those that other providers and gateways add to it."""

    def count(*paths: str) -> int:
        values = (descend(reply.get("usage"), tuple(path.split("."))) for path in paths)
        return max((value for value in values if isinstance(value, int) and 0 <= value < 2**40), default=0)

    prompt = count("prompt_tokens")
    cached = count("prompt_tokens_details.cached_tokens", "cache_read_input_tokens", "prompt_cache_hit_tokens")
    written = count("prompt_tokens_details.cache_write_tokens", "cache_creation_input_tokens")
    written_1h = min(written, count("cache_creation.ephemeral_1h_input_tokens"))
    if cached + written > prompt:  # Anthropic's own count leaves them out.
        prompt += cached + written
    # Gemini bills its thinking, and shows it only in the total.
    completion = max(count("completion_tokens"), count("total_tokens") - prompt if prompt else 0)
    return TokenCounts(prompt, completion, cached, written, written_1h)


def _is_reasoning(part: dict[str, Any]) -> bool:
    return bool(part.get("thought")) or str(part.get("type")).startswith(("thinking", "reasoning"))
