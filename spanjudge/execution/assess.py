"""Binds a record and evaluates it, unless the same inputs have a result already. Runs in worker processes too."""

import hashlib
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from typing import Any

import msgspec

from spanjudge.evaluators.evaluator import Evaluator
from spanjudge.evaluators.result import Failed, MissingInput, NotApplicable, Outcome, Scored, Verdict, scored
from spanjudge.evaluators.runner import failure

NO_ANSWER = "no answer to evaluate: the traced application ended in an error"

_encode = msgspec.json.Encoder(enc_hook=repr).encode
_of_verdict = lru_cache(1_024)(scored)


Bound = tuple[int, dict[str, Any] | Outcome]  # a digest, with the inputs to evaluate or else the outcome


class Case(msgspec.Struct, gc=False):
    record: dict[str, Any]
    partial: bool  # part of the digest, so that a result on a partial trace is replaced once the trace is whole
    known: int | None  # the digest of the target's current result
    refusal: str | None = None  # why it must be skipped whatever its inputs
    failed: bool = False  # the record has no output because the application failed
    former: dict[str, Any] | None = None  # the record as results of data format 1 were made from it, if that differs


class Cases(list[Case]):
    """`bound` is shared by the cases of the same records, so that evaluators with the same inputs bind them once.

    Records that are not `stored` may hold what a digest does not tell apart, such as NaN and None.
    """

    def __init__(self, cases: Iterable[Case], bound: dict[str, Any] | None = None, *, stored: bool = True) -> None:
        super().__init__(cases)
        self.stored = stored
        self.bound = {} if bound is None else bound  # by `Binding.key`

    @cached_property
    def with_result(self) -> list[int]:
        return [index for index, case in enumerate(self) if case.known is not None]


class Preview(msgspec.Struct):
    inputs: dict[str, Any] | None = None
    prompt: list[dict[str, Any]] | None = None  # the exact messages that the judge would get
    outcome: Outcome | None = None  # set if that is settled without evaluating: a skip, or a mapping that fails


Assessed = tuple[int, Outcome]  # the digest of the bound inputs, with their outcome
Assessment = Assessed | None  # None if the current result is of those very inputs


Read = Callable[[Any], dict[str, Any]]  # the inputs from a record
Bind = Callable[[Evaluator, Case], Bound | None]


def bind(evaluator: Evaluator, case: Case) -> Bound | None:
    """The digest and the inputs to evaluate, or the outcome if there are none, or None if there is nothing to do."""
    bound = bound_inputs(evaluator.bind, case)
    return None if is_done(evaluator.bind, case, bound[0]) else bound


def as_bound(evaluator: Evaluator, case: Case) -> Bound:
    """For a case whose record is its inputs. Whoever bound them has their digest."""
    return 0, case.record


def is_done(read: Read, case: Case, digest: int) -> bool:
    return case.known is not None and (digest == case.known or _former_digest(read, case) == case.known)


def bound_inputs(read: Read, case: Case) -> Bound:
    try:
        if case.refusal:
            raise NotApplicable(case.refusal)
        inputs = read(case.record)
        # The mark keeps a result of today from passing for one on the former record, which says less.
        return _digest(case.partial, inputs, 2) if case.former else _digest(case.partial, inputs), inputs
    except MissingInput as error:
        return _without_input(error.name, error.place, case.partial, case.failed)
    except Exception as error:
        return _settled(failure(error), case.partial)


@lru_cache
def _without_input(name: str, place: str, partial: bool, failed: bool) -> Assessed:
    is_outage = failed and place in ("output", "$.output")  # as a skip, it would leave the monitor looking healthy
    return _settled(Failed(NO_ANSWER) if is_outage else failure(MissingInput(name, place)), partial)


def _settled(outcome: Outcome, partial: bool) -> Assessed:
    return _digest(partial, repr(outcome)), outcome


def _former_digest(read: Read, case: Case) -> int | None:
    try:
        return _digest(case.partial, read(case.former)) if case.former else None
    except Exception:
        return None


def assess_now(evaluator: Evaluator, case: Case, bind: Bind) -> Assessment:
    if (bound := bind(evaluator, case)) is None:
        return None
    digest, inputs = bound
    return digest, evaluator.attempt_now(inputs, _shared) if isinstance(inputs, dict) else inputs


def attempt_all(evaluator: Evaluator, inputs: Iterable[dict[str, Any]]) -> list[Outcome]:
    attempt = evaluator.attempt_now
    return [attempt(each, _shared) for each in inputs]


def _shared(returned: Any) -> Scored:
    """No user sees these outcomes, so none can change one that other targets have too."""
    return _of_verdict(returned) if type(returned) is Verdict or type(returned) is bool else scored(returned)


async def assess(evaluator: Evaluator, case: Case, bind: Bind = bind, *, timeout_s: float | None = None) -> Assessment:
    if (bound := bind(evaluator, case)) is None:
        return None
    digest, inputs = bound
    return digest, await evaluator.attempt(inputs, timeout_s=timeout_s) if isinstance(inputs, dict) else inputs


def show(evaluator: Evaluator, case: Case) -> Preview | None:
    """What `assess` would evaluate, if anything."""
    if (bound := bind(evaluator, case)) is None:
        return None
    inputs = bound[1]
    if not isinstance(inputs, dict):
        return Preview(outcome=inputs)
    plain = msgspec.to_builtins(inputs, enc_hook=repr)
    try:
        return Preview(plain, evaluator.prompt(inputs))
    except Exception as error:
        return Preview(plain, outcome=failure(error))


def _digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(_encode(parts), digest_size=8).digest(), signed=True)
