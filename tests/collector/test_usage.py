"""Token counts and costs, against what the price library works out from the right counts."""

import json

import pytest
from genai_prices import Usage, calc_price

from spanjudge.collector.conventions import normalise_span

HAIKU, FLASH, AUDIO = "claude-haiku-4-5", "gemini-2.5-flash", "gpt-audio"
BEDROCK = "us.anthropic.claude-sonnet-4-20250514-v1:0"
PROVIDERS = {HAIKU: "anthropic", FLASH: "google", AUDIO: "openai", BEDROCK: "aws"}


def genai(prompt, completion, **more):
    counts = {"input_tokens": prompt, "output_tokens": completion} | more
    return {f"gen_ai.usage.{name.replace('__', '.')}": size for name, size in counts.items()}


def response(**usage):
    return {"llm.output_messages.0.message.content": "Yes.", "output.value": json.dumps(usage)}


def langfuse(**usage):
    return {"langfuse.observation.usage_details": json.dumps(usage)}


def modalities(**counts):
    return [{"modality": name, "tokenCount": size} for name, size in counts.items()]


SPOKEN = {"input_tokens": 90, "output_tokens": 50, "input_audio_tokens": 70, "output_audio_tokens": 40}
HOUR = {"input_tokens": 905, "output_tokens": 9, "cache_write_tokens": 900, "cache_write_1h_tokens": 600}
SPLIT = {"ephemeral_5m_input_tokens": 300, "ephemeral_1h_input_tokens": 600}
ANTHROPIC = {"input_tokens": 5, "output_tokens": 9, "cache_creation_input_tokens": 900, "cache_creation": SPLIT}
CACHED = {"input_tokens": 1_300, "output_tokens": 9, "cache_read_tokens": 300}
CONVERSE = {"inputTokens": 1_000, "outputTokens": 9, "totalTokens": 1_309, "cacheReadInputTokens": 300}
THOUGHT = {"input_tokens": 20, "output_tokens": 100}
CALLS = {
    "audio in attributes": (AUDIO, genai(90, 50, audio__input_tokens=70, output_audio_tokens=40), SPOKEN),
    "audio in Langfuse's shares": (AUDIO, langfuse(input=20, input_audio=70, output=10, output_audio=40), SPOKEN),
    "audio in OpenAI's details": (
        AUDIO,
        response(
            usage={
                "prompt_tokens": 90,
                "completion_tokens": 50,
                "prompt_tokens_details": {"audio_tokens": 70},
                "completion_tokens_details": {"audio_tokens": 40},
            }
        ),
        SPOKEN,
    ),
    "audio that is partly cached": (
        FLASH,
        response(
            usageMetadata={
                "promptTokenCount": 90,
                "candidatesTokenCount": 5,
                "cachedContentTokenCount": 40,
                "promptTokensDetails": modalities(TEXT=20, AUDIO=70),
                "cacheTokensDetails": modalities(TEXT=10, AUDIO=30),
            }
        ),
        {"input_tokens": 90, "output_tokens": 5, "input_audio_tokens": 70}
        | {"cache_read_tokens": 40, "cache_audio_read_tokens": 30},
    ),
    "an hour's cache in the response alone": (HAIKU, genai(905, 9) | response(usage=ANTHROPIC), HOUR),
    "an hour's cache in Langfuse's shares": (
        HAIKU,
        langfuse(input=5, output=9, input_cache_creation_5m=300, input_cache_creation_1h=600),
        HOUR,
    ),
    "Bedrock's cache in the response": (BEDROCK, response(usage=CONVERSE), CACHED),
    "Bedrock's cache, left out of the attributes": (BEDROCK, genai(1_000, 9) | response(usage=CONVERSE), CACHED),
    "a cache that only the total includes": (
        BEDROCK,
        genai(1_000, 9, cache_read__input_tokens=300, total_tokens=1_309),
        CACHED,
    ),
    "a cache that is included": (BEDROCK, genai(1_300, 9, cache_read__input_tokens=300, total_tokens=1_309), CACHED),
    "thinking in the total alone": (FLASH, genai(20, 30, total_tokens=120), THOUGHT),
    "thinking that is included": (FLASH, genai(20, 100, total_tokens=120, reasoning_tokens=70), THOUGHT),
    "thinking and no text": (
        FLASH,
        response(usageMetadata={"promptTokenCount": 20, "thoughtsTokenCount": 100}),
        THOUGHT,
    ),
    "a total that nothing explains": (HAIKU, genai(20, 100, total_tokens=9_000), THOUGHT),
}


@pytest.mark.parametrize("call", CALLS)
def test_each_token_is_counted_once_and_at_its_own_price(call):
    model, attributes, right = CALLS[call]

    read = normalise_span("chat", {"gen_ai.request.model": model} | attributes, [], "")

    assert (read.prompt_tokens, read.completion_tokens) == (right["input_tokens"], right["output_tokens"])
    listed = calc_price(Usage(**right), model, provider_id=PROVIDERS[model])
    assert read.cost_usd == pytest.approx(float(listed.total_price))


@pytest.mark.parametrize(
    ("name", "model"),
    [
        (f"projects/p/locations/global/publishers/google/models/{FLASH}", FLASH),
        (f"publishers/google/models/{FLASH}", FLASH),
        (f"models/{FLASH}", FLASH),
        (f"arn:aws:bedrock:us-east-1:1:inference-profile/{BEDROCK}", BEDROCK),
        (f"arn:aws:bedrock:us-east-1::foundation-model/{BEDROCK.removeprefix('us.')}", BEDROCK),
    ],
)
def test_a_resource_path_has_its_models_price(name, model):
    read = normalise_span("chat", {"gen_ai.request.model": name} | genai(20, 100), [], "")

    listed = calc_price(Usage(**THOUGHT), model, provider_id=PROVIDERS[model])
    assert (read.model, read.cost_usd) == (name, pytest.approx(float(listed.total_price)))
