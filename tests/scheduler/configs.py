"""Configs that several tests share."""

import json
import textwrap
import threading

from tests.otlp import span

KEYWORD = {"use": "contains_keyword", "keyword": "refund"}
GROUNDED = {"use": "hallucination"}
CALL_USD = 0.02  # of `own_judge`


def configure(project, evaluator=KEYWORD, *, judge=None, judge_options=None, budget=None, **monitor):
    """One monitor, `m`, with one evaluator, `e`."""
    config = {
        "evaluators": {"e": evaluator},
        "monitors": {"m": {"evaluators": ["e"], **monitor}},
        "budget": budget or {},
    }
    if judge:
        config["judges"] = {"default": {"model": "test-judge", "base_url": judge.url, **(judge_options or {})}}
    project.configure(json.dumps(config, indent=1))


def own_judge(project, judge, code):
    """Write checks.py, in which `code` can call the evaluator `coherent`."""
    options = {"base_url": judge.url, "max_tokens": 100, "price": {"input": 0, "output": 1_000}}
    made = f"import spanjudge\ncoherent = spanjudge.CoherenceEvaluator(spanjudge.LLM(model='own', **{options}))\n"
    project.write("checks.py", made + textwrap.dedent(code))


def stall_after(judge, replies):
    allowed = threading.Semaphore(replies)

    def respond(_):
        if not allowed.acquire(blocking=False):
            judge.closing.wait()

    judge.respond = respond


def answer(trace_id, output="Refunds take 30 days.", **options):
    """A root span that has all that the hallucination judge needs."""
    given = {"kind": "AGENT", "span_id": 1, "input": f"Question {trace_id}?", "documents": ["Refunds take 30 days."]}
    return span(trace_id=trace_id, output=output, **given | options)


def answers(count, first=1):
    return [answer(trace_id) for trace_id in range(first, first + count)]
