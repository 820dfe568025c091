"""A real model, downloaded from Hugging Face on the first run (23 MB)."""

import os
from importlib.util import find_spec

import pytest

from spanjudge import SemanticSimilarity
from spanjudge.evaluators.embeddings import LOCAL_MODEL
from tests.otlp import span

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


def test_topics_follow_meaning_and_other_languages_get_their_own(project):
    subjects = [
        "Will it rain today?|Is it sunny outside?|Do I need an umbrella?|How cold is it tonight?|Any storms coming?",
        "I want my money back|Please refund me|Can I be reimbursed?|Return my payment|When is the refund paid?",
        "I forgot my password|I cannot log in|My account is locked|Reset my login|The sign-in page rejects me",
        "|".join(["Wo kann ich parken?"] * 5),
        "|".join(["Meine Rechnung ist zu hoch"] * 5),
        "我要退款|我要退款|我要退款|我要退款|我要退款",
        "今天天气怎么样|今天天气怎么样|今天天气怎么样|今天天气怎么样|今天天气怎么样",
    ]
    texts = [text for subject in subjects for text in subject.split("|")]
    project.send(*(span(trace_id=number, input=text) for number, text in enumerate(texts, 1)))

    ran = project.cli("topics")

    labels = project.sql("SELECT label FROM results ORDER BY trace_id")
    assert [labels.index(label) for label in labels] == [start for start in range(0, 35, 5) for _ in range(5)]
    assert LOCAL_MODEL in ran.out
    assert "TF-IDF was used for 4 sampled texts" in ran.err
