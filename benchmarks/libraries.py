"""Real metrics of autoevals, Ragas and DeepEval as evaluators, against a loopback judge. It needs those installed.

python -m benchmarks.libraries
"""

import json
import os
from collections.abc import Callable
from typing import Any

from spanjudge.evaluators import create_evaluator
from spanjudge.evaluators.result import flatten
from tests.judge_server import JudgeServer, Reply, Request, error

RECORD = {
    "input": "What is the capital of Norway?",
    "output": "Oslo is the capital.",
    "expected": "Oslo",
    "reference": ["Oslo is the capital of Norway."],
}
CLAIM = {"statement": "Oslo is the capital.", "reason": "It is in the source.", "verdict": 1}
# What each metric's prompts ask for, by a word that only they hold.
ANSWERS = {
    "select_choice": {"reasons": "They agree.", "choice": "C"},
    "NLIStatementOutput": {"statements": [CLAIM]},
    "StatementGeneratorOutput": {"statements": [CLAIM["statement"]]},
    "": {"statements": [CLAIM["statement"]], "verdicts": [{"verdict": "yes"}], "reason": "It is.", "score": 9},
}


def respond(request: Request) -> Reply:
    if "DOWN" in (asked := json.dumps(request.body)):
        return error(400)
    text = json.dumps(next(answer for word, answer in ANSWERS.items() if word in asked))
    call = {"id": "1", "type": "function", "function": {"name": "select_choice", "arguments": text}}
    message = {"role": "assistant", "content": text, "tool_calls": [call] if "select_choice" in asked else None}
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    usage = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
    return Reply(
        {"id": "1", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice], "usage": usage}
    )


def metrics(url: str) -> dict[str, Callable[[str], Any]]:
    """Each as a function of its judge's model."""
    import autoevals
    from deepeval.metrics import AnswerRelevancyMetric, GEval
    from deepeval.test_case import SingleTurnParams
    from openai import AsyncOpenAI, OpenAI
    from ragas.llms import llm_factory
    from ragas.metrics import _Faithfulness
    from ragas.metrics.collections import Faithfulness

    compared = [SingleTurnParams.ACTUAL_OUTPUT, SingleTurnParams.EXPECTED_OUTPUT]
    return {
        "autoevals Factuality": lambda model: autoevals.Factuality(model=model, client=OpenAI(base_url=url)),
        "autoevals Factuality, async": lambda model: autoevals.Factuality(
            model=model, client=AsyncOpenAI(base_url=url)
        ),
        "Ragas Faithfulness": lambda model: Faithfulness(llm_factory(model, client=AsyncOpenAI(base_url=url))),
        "Ragas Faithfulness, older": lambda model: _Faithfulness(
            llm=llm_factory(model, client=AsyncOpenAI(base_url=url))
        ),
        "DeepEval AnswerRelevancy": lambda model: AnswerRelevancyMetric(model=model),
        "DeepEval GEval": lambda model: GEval("Right", compared, evaluation_steps=["Compare them."], model=model),
    }


def main() -> None:
    with JudgeServer(respond) as judge:
        os.environ |= {"OPENAI_BASE_URL": judge.url, "OPENAI_API_KEY": "unused"}
        os.environ |= {"RAGAS_DO_NOT_TRACK": "true", "DEEPEVAL_TELEMETRY_OPT_OUT": "1"}
        for name, make in metrics(judge.url).items():
            metric = make("gpt-4o-mini")
            evaluator = create_evaluator(metric)
            version, records = evaluator.version, [RECORD, RECORD | {"output": "DOWN"}, {"input": "No answer."}]
            outcomes = [flatten(outcome) for outcome in evaluator.evaluate_many(records)]
            print(f"{name}: version {version}, {outcomes[0]}")
            assert [outcome.status for outcome in outcomes] == ["ok", "error", "skipped"], outcomes
            assert version == create_evaluator(metric).version != create_evaluator(make("gpt-4o")).version


if __name__ == "__main__":
    main()
