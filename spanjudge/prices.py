"""What a model call costs, from the list prices that ship with genai-prices or a user's own. Nothing is fetched."""

import re
import time
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from genai_prices.types import ModelPrice

_PERIOD_S = 900  # some prices start on a date or depend on the hour, so a look-up holds for this long
_MAX_NAME = 256
# A Bedrock ARN, or a Vertex AI resource path.
_RESOURCE = re.compile(r"(?:(?P<arn>(?:.*/)?arn:[\w-]+:bedrock:.*)|(?:.*/)?publishers/[^/]+/models)/(?P<name>[^/]+)")
_BEDROCK_ID = re.compile(r"[a-z-]+\.[a-z]")  # "amazon.nova-pro-v1:0", or with a region before it
_SELF_HOSTED = frozenset({"ollama", "ollama_chat", "vllm", "hosted_vllm", "lmstudio", "lm_studio", "llamacpp"})

# Tokens that some models bill at a rate of their own, by their name in genai-prices, with the count that includes them.
SHARES = {
    **dict.fromkeys(("input_audio", "input_image", "input_video"), "input"),
    **dict.fromkeys(("output_audio", "output_image", "output_video"), "output"),
    **dict.fromkeys(("cache_audio_read", "cache_image_read"), "cache_read"),
    "cache_write_1h": "cache_write",
}


class _Rates(NamedTuple):
    """US dollars for one of each."""

    request: float
    prompt: float
    completion: float
    cached: float
    cache_write: float
    surcharges: dict[str, float]  # for each of `SHARES`, on top of the rate of the count that includes it


class OwnPrice(NamedTuple):
    """A user's price, in US dollars for a million tokens."""

    model: str  # in any letter case, perhaps after "provider/"; `*` stands for any text
    input: float
    output: float
    cache_read: float
    cache_write: float


def has_own_price(model: str | None, provider: str | None, own: tuple[OwnPrice, ...]) -> bool:
    return bool(own and model and _own_tiers(model[:_MAX_NAME], provider and provider[:_MAX_NAME], own))


def cost_usd(
    model: str | None,
    provider: str | None,
    prompt_tokens: int | None,
    completion_tokens: int | None,
    *,
    cached_tokens: int = 0,
    cache_write_tokens: int = 0,
    shares: Mapping[str, int] | None = None,
    own: tuple[OwnPrice, ...] = (),
) -> float | None:
    """Price one call at today's rates. None, never zero, if the model has no known price or no tokens were counted.

    `prompt_tokens` includes the tokens read from the provider's cache and those written to it. `shares` counts
    the tokens among them all that are named in `SHARES`. A price among `own` wins over the list price.
    """
    if not model or (prompt_tokens is None and completion_tokens is None):
        return None
    if len(model) > _MAX_NAME or (provider and len(provider) > _MAX_NAME):
        return None
    tiers = (_own_tiers(model, provider, own) if own else None) or _tiers(model, provider, time.time() // _PERIOD_S)
    if tiers is None:
        return None
    starts, rates = tiers
    total = max(prompt_tokens or 0, cached_tokens + cache_write_tokens)
    request, prompt, completion, cached, cache_write, surcharges = rates[bisect_left(starts, total)]
    return (
        request
        + (total - cached_tokens - cache_write_tokens) * prompt
        + (completion_tokens or 0) * completion
        + cached_tokens * cached
        + cache_write_tokens * cache_write
        + (sum(size * surcharges.get(name, 0) for name, size in shares.items()) if shares else 0)
    )


@lru_cache(maxsize=1024)
def _own_tiers(model: str, provider: str | None, own: tuple[OwnPrice, ...]) -> tuple[list[int], list[_Rates]] | None:
    """An exact name wins over a pattern, and then the first that was given."""
    names = [model.lower(), f"{provider}/{model}".lower()] if provider else [model.lower()]
    for price in sorted(own, key=lambda price: "*" in price.model):
        if any(fnmatchcase(name, price.model.lower().replace("[", "[[]")) for name in names):
            rates = (price.input / 1e6, price.output / 1e6, price.cache_read / 1e6, price.cache_write / 1e6)
            return [], [_Rates(0, *rates, {})]
    return None


@lru_cache(maxsize=1024)
def _tiers(model: str, provider: str | None, period: float) -> tuple[list[int], list[_Rates]] | None:
    """The prompt sizes past which the price changes, and the rates before the first of them and after each."""
    from genai_prices.types import TieredPrices

    price = _find(model, provider, datetime.fromtimestamp(period * _PERIOD_S, UTC))
    if price is None:
        return None

    def rate(key: str, prompt_tokens: int, otherwise: float = 0.0) -> float:
        value = getattr(price, key, None)
        if isinstance(value, TieredPrices):
            value = next((tier.price for tier in reversed(value.tiers) if prompt_tokens > tier.start), value.base)
        return otherwise if value is None else float(value) / (1e3 if key == "requests_kcount" else 1e6)

    def rates(size: int) -> _Rates:
        prompt = rate("input_mtok", size)
        cached, cache_write = rate("cache_read_mtok", size, prompt), rate("cache_write_mtok", size, prompt)
        base = {"input": prompt, "output": rate("output_mtok", size), "cache_read": cached, "cache_write": cache_write}
        extra = {name: rate(f"{name}_mtok", size, base[part]) - base[part] for name, part in SHARES.items()}
        for medium in ("audio", "image"):  # these tokens are also among the input's, where they were charged for
            extra[f"cache_{medium}_read"] -= extra[f"input_{medium}"]
        surcharges = {name: value for name, value in extra.items() if value}
        return _Rates(rate("requests_kcount", size), prompt, base["output"], cached, cache_write, surcharges)

    tiered = [value for value in vars(price).values() if isinstance(value, TieredPrices)]
    starts = sorted({tier.start for value in tiered for tier in value.tiers})
    tiers = [rates(0), *(rates(start + 1) for start in starts)]
    # A model that is billed by the second or by the page is not free just because its tokens are.
    return (starts, tiers) if any(map(any, tiers)) or not any(vars(price).values()) else None


def _find(model: str, provider: str | None, when: datetime) -> "ModelPrice | None":
    from genai_prices.data import providers
    from genai_prices.data_snapshot import DataSnapshot

    # The library's shared snapshot would remember every name ever asked for.
    snapshot = DataSnapshot(providers=providers, from_auto_update=False)
    for name, seller in _spellings(model, provider):
        if seller and seller.lower() in _SELF_HOSTED:
            return None
        try:
            return snapshot.find_provider_model(name, None, seller, None)[1].get_prices(when)
        except LookupError:
            continue
    return None


def _spellings(model: str, provider: str | None) -> Iterator[tuple[str, str | None]]:
    """Ways to ask for a model, best first. Spans often name a framework or a wire protocol as the provider."""
    if path := _RESOURCE.fullmatch(model):
        model, provider = path["name"], "aws" if path["arn"] else "google"
    prefix, _, rest = model.partition("/")
    if provider:
        yield model, provider
        yield model, provider.partition(".")[0]
    if rest:
        yield rest, prefix
    yield rest or model, None
    if model.startswith("text-embedding-"):  # genai-prices does not guess the provider of these
        yield model, "openai"
    if _BEDROCK_ID.match(model):  # nor of these
        yield model, "aws"
