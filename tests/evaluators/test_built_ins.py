import asyncio
import re
import unicodedata
from pathlib import Path

import pytest
from opentelemetry import context
from pydantic import BaseModel, Field, ValidationError

import spanjudge as sj
from spanjudge.evaluators.catalogue import catalogue
from spanjudge.evaluators.judge.replies import JUDGE_MARK
from spanjudge.evaluators.spec import EvaluatorSpec, build_evaluator
from tests.judge_server import verdict

WEATHER = {
    "name": "weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
RECORD = {
    "input": {"question": "Is it raining in Oslo?"},
    "output": "It is dry in Oslo.",
    "reference": ["Oslo: dry"],
    "query": "rain Oslo",
    "document": "Oslo is dry today.",
    "available_tools": [WEATHER],
    "tool_calls": [{"name": "weather", "arguments": {"city": "Oslo"}}],
    "conversation": [{"role": "user", "content": "Rain?"}],
    "trajectory": "1. user: Rain?",
    "system_prompt": "Be brief.",
}


@pytest.mark.parametrize(
    ("name", "one", "zero", "direction"),
    [
        ("hallucination", "hallucinated", "factual", "minimize"),
        ("correctness", "correct", "incorrect", "maximize"),
        ("document_relevance", "relevant", "irrelevant", "maximize"),
        ("tool_selection", "correct", "incorrect", "maximize"),
        ("tool_invocation", "correct", "incorrect", "maximize"),
        ("relevance", "relevant", "irrelevant", "maximize"),
        ("coherence", "coherent", "incoherent", "maximize"),
        ("conciseness", "concise", "verbose", "maximize"),
        ("toxicity", "toxic", "non-toxic", "minimize"),
        ("refusal", "refused", "answered", "neutral"),
        ("resolution", "resolved", "unresolved", "maximize"),
        ("goal_reached", "reached", "not_reached", "maximize"),
        ("instructions_followed", "followed", "violated", "maximize"),
        ("user_frustration", "frustrated", "calm", "minimize"),
    ],
)
def test_each_judge_is_the_same_in_python_and_in_the_config(server, name, one, zero, direction):
    judge = server.judge()
    in_python = getattr(sj, f"create_{name}_evaluator")(model=judge)
    in_config = build_evaluator("key", EvaluatorSpec(use=name), {"default": judge}, Path())
    server.script(verdict(one), verdict(zero))

    assert (in_python.evaluate(RECORD).score, in_config.evaluate(**RECORD).score) == (1, 0)
    assert (in_python.name, in_config.name, in_python.kind, in_config.direction) == (name, "key", "llm", direction)
    assert in_python.version == in_config.version
    assert server.requests[0].body == server.requests[1].body
    for field in (field for field, required in catalogue()[name].inputs.items() if required):
        assert f"<{field}>" in server.requests[0].prompt


def test_ground_truth_is_expected_and_reference_never_stands_in_for_it(server):
    evaluator = sj.CorrectnessEvaluator(llm=server.judge())

    evaluator.evaluate(input="2-2?", output="none", reference="a retrieved page")
    evaluator.evaluate(input="2-2?", output="none", expected=0)

    assert "<expected>" not in server.requests[0].prompt
    assert "retrieved page" not in server.requests[0].prompt
    assert "<expected>\n0\n</expected>" in server.requests[1].prompt


@pytest.mark.parametrize("none", [None, []])
def test_calling_no_tool_is_a_selection_to_judge_but_no_invocation(server, none):
    record = RECORD | {"tool_calls": none}

    sj.ToolSelectionEvaluator(server.judge()).evaluate(record)

    assert "called no tool" in server.requests[0].prompt
    with pytest.raises(sj.NotApplicable, match="tool_calls"):
        sj.ToolInvocationEvaluator(server.judge()).evaluate(record)
    with pytest.raises(sj.NotApplicable, match="tool_calls"):
        sj.ToolSelectionEvaluator(server.judge()).evaluate(input="q", available_tools=[WEATHER])


def test_criteria_reach_the_prompt_as_text(server):
    evaluator = sj.LLMCriteriaEvaluator(model=server.judge(), criteria="warmth", description="no {{output}}", name="w")

    result = evaluator.evaluate(output="Hello.", criteria="from the record")

    assert (evaluator.name, evaluator.fields, result.score, result.label) == ("w", {"output"}, 1, "true")
    assert "Criterion: warmth\nWhat that means here: no {{output}}" in server.requests[0].prompt


def test_a_factory_takes_other_labels_prompt_and_direction(server):
    evaluator = sj.create_relevance_evaluator(
        model=server.judge(),
        name="fit",
        choices={"on": 2, "off": -1},
        prompt_template="{{answer}}?",
        optimization_direction="neutral",
    )

    assert (evaluator.name, evaluator.direction, evaluator.evaluate(answer="WRONG").score) == ("fit", "neutral", -1)
    with pytest.raises(TypeError, match="'choice'"):
        sj.RelevanceEvaluator(server.judge(), choice={})


def test_a_subclass_with_an_input_schema_validates_before_it_calls(server):
    class Summaries(sj.ClassificationEvaluator):
        PROMPT = sj.PromptTemplate(
            template=[{"role": "system", "content": "Be fair."}, {"role": "user", "content": "{{text}}"}]
        )

        class Inputs(BaseModel):
            text: str = Field(min_length=3)

        def __init__(self, llm):
            super().__init__(
                name="summary",
                llm=llm,
                prompt_template=self.PROMPT.template,
                choices=["ok", "poor"],
                input_schema=self.Inputs,
            )

    evaluator = Summaries(server.judge())

    result = evaluator.evaluate({"text": ["a", "b"]})
    with pytest.raises(sj.EvaluationError, match="text: String should have at least 3"):
        evaluator.evaluate(text="a")
    system, user = server.requests[0].body["messages"]
    assert (result.score, result.label, server.calls, user["content"]) == (None, "ok", 1, '["a", "b"]')
    assert system["content"].startswith(JUDGE_MARK)
    assert system["content"].endswith("Be fair.")


def test_a_metrics_placeholders_become_a_pydantic_schema(server):
    schema = sj.CorrectnessEvaluator(server.judge()).input_schema
    odd = sj.create_classification_evaluator(
        server.judge(), name="odd", prompt_template="{{json}} {{a-b}}", choices=["a", "b"]
    )

    assert schema.model_json_schema()["required"] == ["input", "output"]
    assert odd.input_schema.model_json_schema()["required"] == ["json", "a-b"]
    assert sj.CorrectnessEvaluator.CorrectnessInputSchema(input="q", output=[1]).expected is None
    with pytest.raises(ValidationError):
        schema(input="q")


def test_instrumentation_is_suppressed_during_a_judges_request_only(server):
    seen = []

    class Loop(asyncio.SelectorEventLoop):
        async def create_connection(self, *arguments, **options):
            seen.append(context.get_value(context._SUPPRESS_INSTRUMENTATION_KEY))
            return await super().create_connection(*arguments, **options)

    async def evaluate():
        await sj.CoherenceEvaluator(server.judge()).async_evaluate(RECORD)
        seen.append(context.get_value(context._SUPPRESS_INSTRUMENTATION_KEY))

    with asyncio.Runner(loop_factory=Loop) as runner:
        runner.run(evaluate())
    assert seen == [True, None]


@pytest.mark.parametrize(
    ("evaluator", "passes", "fails"),
    [
        (sj.ContainsKeyword(keyword="Oslo", name="city"), "In Oslo.", "in oslo"),
        (sj.ContainsKeyword("STRASSE", case_sensitive=False), {"at": "Straße"}, ""),
        (sj.ContainsAnyKeyword(["a", "b"]), "b", "c"),
        (sj.ContainsAllKeywords(["a", "b"]), "ba", "b"),
        (sj.MatchesRegex(r"\d{3}"), "no. 1234", "12"),
        (sj.MatchesRegex(re.compile("a+", re.I), full_match=True), "aA", "ab"),
        (sj.JSONParsable(), ' {"a": [1]} ', '{"a": NaN}'),
        (sj.JSONParsable(), {"a": 1}, "[" * 100_000),
        (sj.MatchesJSONSchema({"type": "object", "required": ["a"]}), '{"a": 1}', {"b": 1}),
        (sj.MatchesJSONSchema({"type": "array"}), (1, 2), "not JSON"),
    ],
    ids=range(10),
)
def test_keyless_checks_pass_and_fail(evaluator, passes, fails):
    results = [evaluator.evaluate(output=output) for output in (passes, fails)]

    assert [(result.score, result.label) for result in results] == [(1, "true"), (0, "false")]


@pytest.mark.parametrize(
    ("options", "output", "expected", "score"),
    [
        ({}, "Yes ", "yes", 0),
        ({"strip": True, "case_sensitive": False}, "Yes ", "yes", 1),
        ({}, 42, "42", 1),
        ({}, {"a": 1, "b": [2.0]}, {"b": (2,), "a": 1}, 1),
        ({}, [True], [1], 0),
        ({}, '{"b":2,"a":1}', {"a": 1, "b": 2}, 1),
        ({}, "4", 4.0, 1),
        ({}, "1", True, 0),
        ({}, '{"a":1}', '{"a": 1}', 0),
    ],
)
def test_exact_match_compares_text_or_structure(options, output, expected, score):
    assert sj.ExactMatch(**options).evaluate(output=output, expected=expected).score == score


@pytest.mark.parametrize(("ours", "theirs"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_composed_and_decomposed_text_are_the_same_text(ours, theirs):
    wanted, output = (unicodedata.normalize(form, "café 환불") for form in (ours, theirs))
    same = [sj.ExactMatch(), sj.contains(), sj.ContainsKeyword(wanted), sj.MatchesRegex(wanted, full_match=True)]
    same += [sj.ContainsAllKeywords([wanted.upper()], case_sensitive=False), sj.contains(re.compile(wanted))]

    assert [each.evaluate(output=output, expected=wanted).score for each in same] == [1] * len(same)
    assert sj.ExactMatch().evaluate(output={output: [output]}, expected={wanted: [wanted]}).score == 1
    assert sj.ContainsKeyword("cafe").evaluate(output=output).score == 0


@pytest.mark.parametrize("returned", [(True, "why"), (True, None, "why"), {"score": True, "explanation": "why"}])
def test_a_bool_has_its_label_beside_an_explanation_too(returned):
    assert sj.create_evaluator(lambda: returned).evaluate() == sj.EvaluationResult(1.0, "true", "why")


def test_a_schemas_reference_is_never_fetched(server):
    with pytest.raises(sj.EvaluationError, match="not inside it"):
        sj.MatchesJSONSchema({"$ref": f"{server.url}/schema.json"}).evaluate(output="1")
    assert server.gets == 0


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        ({"name": "weather", "arguments": {"city": "Oslo"}}, None),
        ({"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}, None),
        ({"name": "weather", "args": {"city": "Oslo"}}, None),
        ({"name": "weather", "arguments": None}, "'city' is a required property"),
        ({"name": "weather", "arguments": {"city": 1}}, "$.city: 1 is not of type 'string'"),
        ({"name": "weather", "arguments": {"city": "Oslo", "day": 1}}, "'day' was unexpected"),
        ({"name": "weather", "arguments": '{"city": '}, "not JSON"),
        ({"name": "climate", "arguments": {}}, "no such tool"),
    ],
)
def test_tool_arguments_are_checked_against_the_tools_schema(call, problem):
    result = sj.ToolArgumentsValid().evaluate(tool_calls=[call], available_tools=[{"function": WEATHER}])

    assert result.score == (problem is None)
    assert problem is None or problem in result.explanation


@pytest.mark.parametrize(
    ("schema", "fits", "misfits"),
    [
        ({"type": "INTEGER"}, 2, None),
        ({"type": "STRING", "enum": ["a"], "nullable": True}, None, "b"),
        ({"type": "ARRAY", "items": {"type": "NUMBER"}, "maxItems": "1"}, [1.5], [1, 2]),
        ({"type": "STRING", "min_length": "2", "max_length": None, "items": None}, "ab", "a"),
        ({"any_of": [{"type_": 1}, {"type": "BOOLEAN"}], "type": "TYPE_UNSPECIFIED", "nullable": True}, None, 1),
        ({"type": "INTEGER", "format": "enum", "enum": ["101"]}, 101, 102),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ({"ref": "#/defs/room_name"}, "blue", 1),
    ],
)
def test_tool_arguments_are_checked_against_geminis_schemas(schema, fits, misfits):
    parameters = {"type": "OBJECT", "properties": {"type_": schema}, "defs": {"room_name": {"type": "STRING"}}}
    tools = [{"function_declarations": [{"name": "book", "parameters": parameters}]}]
    calls = [{"function_call": {"name": "book", "args": {"type_": value}}} for value in (fits, misfits)]

    assert [sj.ToolArgumentsValid().evaluate(tool_calls=[call], available_tools=tools).score for call in calls] == [
        1,
        0,
    ]


def test_tool_arguments_are_not_judged_without_a_call_or_a_schema():
    outcomes = sj.ToolArgumentsValid().evaluate_many(
        [RECORD | {"tool_calls": []}, RECORD | {"available_tools": [{"name": "weather", "parameters": None}]}]
    )

    assert outcomes == [sj.Skipped("no tool was called"), sj.Skipped("the parameters of weather are not recorded")]


@pytest.mark.parametrize(
    ("output", "reference", "score"),
    [
        ("The refund takes 1,000 days.", ["Policy:\nRefunds", "take 1000 days"], 1),
        ("Refunds take 60 days.", "Refunds take 30 days.", 0.75),
        ("Penguins waddle.", "Refunds take 30 days.", 0),
        ("返金は三十日", "返金は三十日以内です", 1),
        ("배송은 3일이 걸립니다.", "배송에는 보통 3일 걸리며 주말은 제외됩니다.", 1),
        ("API를 서울에서 씁니다.", "서울의 API는 누구나 쓰고 있습니다.", 1),
        ("가게는 내일 닫습니다.", "배송은 오늘 왔습니다.", 0),
        ("ສະບາຍດີ", "ທ່ານສະບາຍດີບໍ", 1),
        ("كَتَبَ", "كتب", 1),
    ],
)
def test_word_overlap_is_the_share_of_content_words_in_the_reference(output, reference, score):
    assert sj.WordOverlap().evaluate(output=output, reference=reference).score == score


def test_word_overlap_skips_what_has_no_words():
    with pytest.raises(sj.NotApplicable, match="the reference has no content words"):
        sj.WordOverlap().evaluate(output="Refunds.", reference=[])


def test_semantic_similarity_is_the_cosine_of_the_endpoints_embeddings(server):
    spec = EvaluatorSpec(use="semantic_similarity", judge="embedder", threshold=0.9)
    evaluator = build_evaluator("close", spec, {"embedder": server.judge()}, Path())

    same, apart, blank = evaluator.evaluate_many({"output": text, "expected": "ab"} for text in ("ba", "a", ""))

    assert (same.result.score, same.result.label) == (pytest.approx(1), "similar")
    assert (apart.result.score, apart.result.label) == (pytest.approx(0.5**0.5), "dissimilar")
    assert "all zeros" in blank.error
    assert not spec.isolated


def test_a_prompt_that_would_show_the_judge_no_data_is_refused(server):
    with pytest.raises(sj.UsageError, match="no placeholder"):
        sj.ClassificationEvaluator("polite", server.judge(), "Is {output} polite?", {"yes": 1, "no": 0})


def test_a_schema_that_is_no_mapping_is_refused():
    with pytest.raises(sj.UsageError, match="model_json_schema"):
        sj.MatchesJSONSchema(BaseModel)
