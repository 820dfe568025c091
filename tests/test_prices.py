import subprocess
import sys
from contextlib import suppress

import pytest
from genai_prices import Usage, calc_price
from genai_prices.data import providers
from genai_prices.types import TieredPrices

from spanjudge.prices import cost_usd


def library_price(model, provider, prompt, completion, cached=0, written=0):
    usage = Usage(input_tokens=prompt, output_tokens=completion, cache_read_tokens=cached, cache_write_tokens=written)
    return float(calc_price(usage, model, provider_id=provider).total_price)


def listed_models():
    """Every model that the library finds by its own id, with its provider and today's prices."""
    for provider in providers:
        for model in provider.models:
            with suppress(LookupError):
                yield model.id, provider.id, calc_price(Usage(), model.id, provider_id=provider.id).model_price


def test_prices_are_the_librarys_own():
    models = list(listed_models())
    assert len(models) > 500
    for model, provider, _ in models[::3]:
        for prompt, completion, cached, written in [(1_000, 200, 0, 0), (5_000, 10, 3_000, 500)]:
            cost = cost_usd(model, provider, prompt, completion, cached_tokens=cached, cache_write_tokens=written)
            expected = library_price(model, provider, prompt, completion, cached, written)
            assert (cost or 0) == pytest.approx(expected, rel=1e-9), model


def test_tiered_prices_change_where_the_librarys_do():
    edges = [
        (model, provider, tier.start)
        for model, provider, price in listed_models()
        if isinstance(price.input_mtok, TieredPrices)
        for tier in price.input_mtok.tiers
    ]
    assert edges
    for model, provider, start in edges:
        for prompt in (start, start + 1):
            expected = library_price(model, provider, prompt, 100, 50)
            assert cost_usd(model, provider, prompt, 100, cached_tokens=50) == pytest.approx(expected, rel=1e-9), model


@pytest.mark.parametrize(
    ("model", "provider"),
    [
        ("gpt-4o-mini", None),
        ("GPT-4o-mini-2024-07-18", "OpenAI"),
        ("gpt-4o-mini", "openai.chat"),
        ("gpt-4o-mini", "strands-agents"),
        ("openai/gpt-4o-mini", None),
        ("openai/gpt-4o-mini", "litellm"),
    ],
)
def test_a_model_is_found_however_spans_name_it(model, provider):
    assert cost_usd(model, provider, 94, 19) == pytest.approx(library_price("gpt-4o-mini", "openai", 94, 19))


def test_an_embedding_has_only_prompt_tokens_and_may_name_no_provider():
    expected = library_price("text-embedding-3-small", "openai", 1_000, 0)
    assert cost_usd("text-embedding-3-small", None, 1_000, None) == pytest.approx(expected)


@pytest.mark.parametrize(
    "call",
    [
        ("our-own-model", None, 10, 10),
        ("our-own-model", "openai", 10, 10),
        ("deepseek-chat", "ollama", 10, 10),
        ("ollama/deepseek-chat", None, 10, 10),
        ("gpt-4o" + "o" * 10_000, "openai", 10, 10),
        (None, "openai", 10, 10),
        ("gpt-4o-mini", "openai", None, None),
        ("whisper-large-v3", "groq", 10, 10),
    ],
    ids=lambda call: str(call)[:40],
)
def test_what_cannot_be_priced_has_no_cost_rather_than_zero(call):
    assert cost_usd(*call) is None


def test_the_price_list_is_loaded_only_when_a_price_is_needed():
    code = "import sys, spanjudge.prices; print('genai_prices' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
