"""What runs inside a worker process, where users' code may hang, exit or eat memory at no one else's cost."""

import json
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import replace

from spanjudge.errors import SpanjudgeError
from spanjudge.evaluators.evaluator import Evaluator
from spanjudge.evaluators.result import Failed, Scored
from spanjudge.evaluators.runner import run_each, run_sync, timed_out
from spanjudge.execution import memory, messages
from spanjudge.execution.assess import Assessment, Case, Preview, assess, assess_now, show
from spanjudge.execution.definition import EvaluatorDefinition
from spanjudge.execution.judge_calls import ParentHooks
from spanjudge.processes import spare_users_allocator
from spanjudge.text import metadata_json

SLICE_S = 0.5  # a call returns what it has after this long, so results show early and a kill loses little
ASYNC_AT_ONCE = 64

_evaluator: Evaluator  # set by `load`
_hooks: ParentHooks  # set by `main`


class _Overdue(BaseException):
    """Not an Exception, so that an evaluator's own `except Exception` lets it through."""


def main() -> None:
    """Make the parent's calls, one at a time, until it goes."""
    global _hooks
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    parent = messages.Parent(int(sys.argv[1]))
    _hooks = ParentHooks(parent)
    del sys.argv[1:]
    _end_with_parent()
    threading.Thread(target=memory.exit_when_over_limit, name="memory", daemon=True).start()
    spare_users_allocator()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # an evaluator's print() must not end up in --json
    while True:
        call = parent.next_call()
        try:
            parent.end_call(messages.result(pickle.loads(call)()))
        except Exception as error:
            parent.end_call(messages.failure(error))


def load(definition: EvaluatorDefinition, version: str) -> None:
    global _evaluator
    _evaluator = definition.build()
    if _evaluator.version != version:
        raise SpanjudgeError(f"{definition.name} was edited while it was running")
    _hooks.install()
    memory.refuse_huge_allocations()


def show_all(cases: Sequence[Case]) -> list[Preview | None]:
    return [show(_evaluator, case) for case in cases]


def work(cases: Sequence[Case], *, timeout_s: float) -> list[Assessment]:
    """Assess the first of the cases, and as many more as fit in a slice of time."""

    async def assess_in_task(index: int) -> Assessment:
        _hooks.task_case.set(index)
        return await assess(_evaluator, cases[index], timeout_s=timeout_s)

    done: list[Assessment] = []
    deadline = time.monotonic() + SLICE_S
    signal.signal(signal.SIGALRM, _interrupt)
    while len(done) < len(cases) and (not done or time.monotonic() < deadline):
        if _evaluator.is_async:
            some = range(len(cases))[len(done) : len(done) + ASYNC_AT_ONCE]
            done += run_sync(run_each(some, assess_in_task, concurrency=len(some)))
        else:
            _hooks.case = len(done)
            done.append(_assess_in_time(cases[len(done)], timeout_s))
    _hooks.case = None
    return list(map(_portable, _hooks.checked(done)))


def _portable(assessment: Assessment) -> Assessment:
    """Metadata as plain data: the parent can neither import a user's class nor be sent a lambda."""
    match assessment:
        case digest, Scored(result) if result.metadata:
            return digest, Scored(replace(result, metadata=json.loads(metadata_json(result.metadata))))
        case digest, Failed(metadata=metadata) as failed if metadata:
            return digest, replace(failed, metadata=json.loads(metadata_json(metadata)))
    return assessment


def _end_with_parent() -> None:
    """Have the kernel send SIGIO, which is fatal on Linux, when the parent's end of our standard input closes.

    The thread that listens to the parent cannot run while an evaluator hangs in C code that holds the GIL.
    """
    pipe = os.dup(sys.stdin.fileno())
    import fcntl  # Windows has none, and runs evaluators in process

    fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())


def _assess_in_time(case: Case, timeout_s: float) -> Assessment:
    """An alarm ends most hangs at no cost. The pool kills the process for the rest."""
    try:
        signal.setitimer(signal.ITIMER_REAL, timeout_s)
        try:
            return assess_now(_evaluator, case)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except _Overdue:
        return 0, timed_out(timeout_s, was_blocking=True)
    except SystemExit as error:
        return 0, Failed(f"the evaluator called exit({error.code!r})")


def _interrupt(*_: object) -> None:
    raise _Overdue
