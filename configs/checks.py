"""The evaluators that own_python.yaml names."""

import re

from spanjudge import EvaluationResult, NotApplicable

NUMBER = re.compile(r"\d+(?:\.\d+)?")


def is_brief(output: str) -> bool:
    return len(output.split()) <= 80


def numbers_have_a_source(question: str, output: str, reference: list[str]) -> EvaluationResult:
    """The share of the reply's numbers that stand in the question, a retrieved document or a tool's result."""
    stated = set(NUMBER.findall(output))
    if not stated:
        raise NotApplicable("the reply has no numbers")
    new = stated - set(NUMBER.findall(" ".join([question, *reference])))
    return EvaluationResult(
        score=1 - len(new) / len(stated), explanation=f"no source for {', '.join(sorted(new))}" if new else None
    )
