"""A real model, downloaded from Hugging Face on the first run (23 MB)."""

import os
from importlib.util import find_spec

import pytest

from spanjudge import SemanticSimilarity
from spanjudge.evaluators.embeddings import LOCAL_MODEL

pytestmark = pytest.mark.skipif(
    not find_spec("fastembed") and not os.environ.get("CI"), reason="the extra is not installed: pip install fastembed"
)


@pytest.fixture(scope="module")
def similarity():
    return SemanticSimilarity()


def test_a_local_model_tells_a_paraphrase_from_another_subject(similarity):
    outputs = [
        "You will get your refund within five days.",
        "Penguins live in Antarctica.",
        "",
        "Half an emoji: \ud83d",
    ]

    outcomes = similarity.evaluate_many({"output": output, "expected": "Refunds take five days."} for output in outputs)

    assert [each.result.label for each in outcomes] == ["similar", "dissimilar", "dissimilar", "dissimilar"]
    assert outcomes[0].result.metadata == {"model": LOCAL_MODEL}


def test_text_past_the_models_token_limit_counts(similarity):
    start = "Thank you for writing to us about your order. " * 60
    refund, penguins = (start + end * 200 for end in ("Your refund is on its way. ", "Penguins live in Antarctica. "))

    assert similarity.evaluate(output=refund, expected=penguins).label == "dissimilar"
    assert similarity.evaluate(output=refund, expected=refund).score == pytest.approx(1)


def test_a_model_that_failed_to_load_is_not_tried_again_for_each_record():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    late, record = SemanticSimilarity("known-too-late"), {"output": "a", "expected": "b"}
    (first,) = late.evaluate_many([record])
    TextEmbedding.add_custom_model(late.model, PoolingType.MEAN, True, sources=ModelSource(hf=LOCAL_MODEL), dim=384)

    assert "cannot load the embedding model known-too-late" in first.error
    assert first.retryable
    assert late.evaluate_many([record]) == [first]


@pytest.mark.parametrize("character", [" ", "x", "!", "語", "\u200b"])
def test_text_without_words_or_spaces_is_embedded(similarity, character):
    text = character * 600

    assert similarity.evaluate(output=text, expected=text).score == pytest.approx(1)
