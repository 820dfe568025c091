"""Configs that several tests share."""

import json
import threading

from tests.otlp import span

KEYWORD = {"use": "contains_keyword", "keyword": "refund"}
GROUNDED = {"use": "hallucination"}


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
