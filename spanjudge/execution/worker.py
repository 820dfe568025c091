"""What runs inside a worker process, where users' code may hang, exit or eat memory at no one else's cost."""

import fcntl
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from spanjudge.errors import SpanjudgeError
from spanjudge.evaluators.evaluator import Evaluator
from spanjudge.evaluators.result import Failed
from spanjudge.evaluators.runner import run_each, run_sync, timed_out
from spanjudge.evaluators.spec import DEFAULT_CODE_TIMEOUT_S
from spanjudge.execution import memory
from spanjudge.execution.assess import Assessment, Case, Preview, assess, assess_now, show
from spanjudge.execution.definition import EvaluatorDefinition, EvaluatorInfo
from spanjudge.processes import follow_parent, spare_users_allocator

SLICE_S = 0.5  # a call returns what it has after this long, so results show early and a kill loses little
ASYNC_AT_ONCE = 64

_built: dict[str, Evaluator] = {}


class EvaluatorChanged(SpanjudgeError):
    """The code on disk is no longer the version that was planned."""


class _Overdue(BaseException):
    """Not an Exception, so that an evaluator's own `except Exception` lets it through."""


def start(definition: EvaluatorDefinition | None = None) -> None:
    """Set the process up. Building the evaluator here keeps its loading out of any record's time."""
    follow_parent(memory.exit_if_over_limit)
    _end_with_parent()
    spare_users_allocator()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # an evaluator's print() must not end up in --json
    sys.dont_write_bytecode = True  # cached bytecode would hide an edit of the same size within the same second
    if definition is not None:
        with suppress(Exception):  # the first call builds it again, and reports the error
            _evaluator(definition)
        memory.refuse_huge_allocations()


def describe(definition: EvaluatorDefinition) -> EvaluatorInfo:
    return EvaluatorInfo.of(definition)


def show_all(definition: EvaluatorDefinition, cases: Sequence[Case]) -> list[Preview | None]:
    return [show(_evaluator(definition), case) for case in cases]


def work(definition: EvaluatorDefinition, cases: Sequence[Case], *, version: str) -> list[Assessment]:
    """Assess the first of the cases, and as many more as fit in a slice of time."""
    evaluator, timeout_s = _evaluator(definition), time_limit_s(definition)
    if evaluator.version != version:
        raise EvaluatorChanged(f"{definition.name} was edited while it was running")
    done: list[Assessment] = []
    deadline = time.monotonic() + SLICE_S
    signal.signal(signal.SIGALRM, _interrupt)
    while len(done) < len(cases) and (not done or time.monotonic() < deadline):
        if evaluator.is_async:
            some = cases[len(done) : len(done) + ASYNC_AT_ONCE]
            done += run_sync(
                run_each(some, lambda case: assess(evaluator, case, timeout_s=timeout_s), concurrency=len(some))
            )
        else:
            done.append(_assess_in_time(evaluator, cases[len(done)], timeout_s))
    return done


def time_limit_s(definition: EvaluatorDefinition) -> float:
    return definition.spec.timeout_s or DEFAULT_CODE_TIMEOUT_S


def _end_with_parent() -> None:
    """Have the kernel send SIGIO, which is fatal on Linux, when the pipe from the parent closes.

    The thread that follows the parent cannot run while an evaluator hangs in C code that holds the GIL.
    """
    parent = multiprocessing.parent_process()
    assert parent is not None
    fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)


def _evaluator(definition: EvaluatorDefinition) -> Evaluator:
    if definition.name not in _built:
        _built[definition.name] = definition.build()
    return _built[definition.name]


def _assess_in_time(evaluator: Evaluator, case: Case, timeout_s: float) -> Assessment:
    """An alarm ends most hangs at no cost. The pool kills the process for the rest."""
    try:
        signal.setitimer(signal.ITIMER_REAL, timeout_s)
        try:
            return assess_now(evaluator, case)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except _Overdue:
        return 0, timed_out(timeout_s, was_blocking=True)
    except SystemExit as error:
        return 0, Failed(f"the evaluator called exit({error.code!r})")


def _interrupt(*_: object) -> None:
    raise _Overdue
