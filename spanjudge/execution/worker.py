"""What runs inside a worker process, where users' code may hang, exit or eat memory at no one else's cost."""

import ctypes
import json
import math
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from spanjudge.errors import SpanjudgeError
from spanjudge.evaluators.evaluator import Evaluator
from spanjudge.evaluators.result import Failed, Scored
from spanjudge.evaluators.runner import run_each, run_sync, timed_out
from spanjudge.execution import memory, messages
from spanjudge.execution.assess import Assessment, Bind, Case, Preview, assess, assess_now, show
from spanjudge.execution.definition import EvaluatorDefinition, EvaluatorInfo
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


def inspect(definition: EvaluatorDefinition) -> tuple[EvaluatorInfo, bool]:
    """With whether this process can inspect another of the module's. One made on demand may have loaded more."""
    info, (module, _, name) = EvaluatorInfo.of(definition), (definition.spec.python or "").partition(":")
    return info, "." not in name and "__getattr__" not in vars(sys.modules[module])


def load(definition: EvaluatorDefinition, version: str) -> None:
    global _evaluator
    _evaluator = definition.build()
    if _evaluator.version != version:
        raise SpanjudgeError(f"{definition.name} was edited while it was running")
    _hooks.install()
    memory.refuse_huge_allocations()


def show_all(cases: Sequence[Case]) -> list[Preview | None]:
    return [show(_evaluator, case) for case in cases]


def work(cases: Sequence[Case], *, timeout_s: float, bind: Bind) -> list[Assessment]:
    """Assess the first of the cases, and as many more as fit in a slice of time."""

    async def assess_in_task(index: int) -> Assessment:
        _hooks.task_case.set(index)
        return await assess(_evaluator, cases[index], bind, timeout_s=timeout_s)

    done: list[Assessment] = []
    deadline = time.monotonic() + SLICE_S
    if _evaluator.is_async:
        while len(done) < len(cases) and (not done or time.monotonic() < deadline):
            some = range(len(cases))[len(done) : len(done) + ASYNC_AT_ONCE]
            done += run_sync(run_each(some, assess_in_task, concurrency=len(some)))
    else:
        with closing(_Alarm(timeout_s)) as alarm:
            for _hooks.case, case in enumerate(cases):
                if (now := time.monotonic()) >= deadline and done:
                    break
                done.append(alarm.guard(case, bind, now))
    _hooks.case = None
    return list(map(_portable, _hooks.checked(done)))


def _portable(assessment: Assessment) -> Assessment:
    """Metadata as plain data: the parent can neither import a user's class nor be sent a lambda."""
    if assessment is None:
        return None
    digest, outcome = assessment
    if type(outcome) is Scored and (result := outcome.result).metadata:
        return digest, Scored(replace(result, metadata=json.loads(metadata_json(result.metadata))))
    if type(outcome) is Failed and outcome.metadata:
        return digest, replace(outcome, metadata=json.loads(metadata_json(outcome.metadata)))
    return assessment


def _end_with_parent() -> None:
    """Have the kernel send SIGIO when the parent's end of our standard input closes, and exit on it.

    Neither the thread that listens to the parent nor a handler in Python can run while an evaluator hangs in C code
    that holds the GIL. So the handler is C's `_exit`. Without one, macOS would discard the signal.
    """
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGIO, libc["_exit"])
    pipe = os.dup(sys.stdin.fileno())
    import fcntl  # Windows has none, and runs evaluators in process

    fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())


class _Alarm:
    """Ends most hangs at no cost. The pool kills the process for the rest.

    Setting the timer takes longer than most checks, so it is set once, and again only if it rings too early.
    """

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s, self._due, self._is_set = timeout_s, math.inf, False
        signal.signal(signal.SIGALRM, self._ring)

    def guard(self, case: Case, bind: Bind, now: float) -> Assessment:
        try:
            try:
                self._due = now + self._timeout_s
                if not self._is_set:
                    self._set(self._timeout_s)
                return assess_now(_evaluator, case, bind)
            finally:
                self._due = math.inf
        except _Overdue:
            return 0, timed_out(self._timeout_s, was_blocking=True)
        except SystemExit as error:
            return 0, Failed(f"the evaluator called exit({error.code!r})")

    def close(self) -> None:
        self._set(0)

    def _set(self, seconds: float) -> None:
        self._is_set = True
        signal.setitimer(signal.ITIMER_REAL, seconds)

    def _ring(self, *_: object) -> None:
        self._is_set = False
        if (left_s := self._due - time.monotonic()) <= 0:
            raise _Overdue
        if left_s < math.inf:
            self._set(left_s)
