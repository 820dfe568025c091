"""A config evaluator's `timeout` in a suite, held by the pools that hold it in a monitor."""

import copy
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from spanjudge.evaluators.evaluator import Evaluator
from spanjudge.evaluators.result import EvaluationError, EvaluationResult, NotApplicable, Scored, Skipped
from spanjudge.execution.definition import EvaluatorDefinition
from spanjudge.execution.pools import InProcess, Pool, Workers, outcomes


@contextmanager
def time_limited(evaluator: Evaluator, definition: EvaluatorDefinition) -> Iterator[Evaluator]:
    """The evaluator, stopped at its `timeout` if it has one. Only a worker process can stop blocking code."""
    if definition.spec.timeout is None:
        yield evaluator
        return
    needs_worker = definition.spec.isolated and not evaluator.is_async
    pool: Pool = (
        Workers(definition, evaluator.version) if needs_worker else InProcess(evaluator, definition.spec.timeout_s)
    )

    def bind(record: dict[str, Any]) -> dict[str, Any]:
        """The pool binds. It gets only what that needs, since the rest may not travel to a worker."""
        fields = evaluator.fields
        return {"record": {name: value for name, value in record.items() if fields is None or name in fields}}

    async def evaluate(record: dict[str, Any]) -> EvaluationResult:
        (outcome,) = await outcomes(pool, [record])
        match outcome:
            case Scored(result):
                return result
            case Skipped(reason):
                raise NotApplicable(reason)
        raise EvaluationError(outcome.error, metadata=outcome.metadata)

    limited = copy.copy(evaluator)
    vars(limited).update(bind=bind, function=evaluate, is_async=True)
    with closing(pool):
        yield limited
