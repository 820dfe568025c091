"""Binds a record and evaluates it, unless the same inputs have a result already. Runs in worker processes too."""

import hashlib
from typing import Any

import msgspec

from spanjudge.evaluators.evaluator import Evaluator
from spanjudge.evaluators.result import Failed, NotApplicable, Outcome, Skipped
from spanjudge.evaluators.runner import failure

NO_ANSWER = "no answer to evaluate: the traced application ended in an error"

_encode = msgspec.json.Encoder(enc_hook=repr).encode


Bound = tuple[int, dict[str, Any] | Outcome]  # a digest, with the inputs to evaluate or else the outcome
Bindings = dict[tuple[str, bool], Bound]  # of one record, by `Evaluator.binding_key` and `Case.partial`


class Case(msgspec.Struct, gc=False):
    record: dict[str, Any]
    partial: bool  # part of the digest, so that a result on a partial trace is replaced once the trace is whole
    known: int | None  # the digest of the target's current result
    refusal: str | None = None  # why it must be skipped whatever its inputs
    failed: bool = False  # the record has no output because the application failed
    former: dict[str, Any] | None = None  # the record as results of data format 1 were made from it, if that differs
    bindings: Bindings = {}  # shared by the cases of one record, so that evaluators with the same inputs bind it once

    def __reduce__(self) -> tuple[object, ...]:
        """A worker runs one evaluator, and has no use for the bindings of others."""
        return Case, (self.record, self.partial, self.known, self.refusal, self.failed, self.former)


class Preview(msgspec.Struct):
    inputs: dict[str, Any] | None = None
    prompt: list[dict[str, Any]] | None = None  # the exact messages that the judge would get
    outcome: Outcome | None = None  # set if that is settled without evaluating: a skip, or a mapping that fails


# The digest of the bound inputs with their outcome, or None if the current result is of those very inputs.
Assessment = tuple[int, Outcome] | None


def bind(evaluator: Evaluator, case: Case) -> Bound | None:
    """The digest and the inputs to evaluate, or the outcome if there are none, or None if there is nothing to do."""
    key = evaluator.binding_key, case.partial
    if (bound := case.bindings.get(key)) is None:
        bound = case.bindings[key] = _bound(evaluator, case)
    is_done = case.known is not None and (bound[0] == case.known or _former_digest(evaluator, case) == case.known)
    return None if is_done else bound


def _bound(evaluator: Evaluator, case: Case) -> Bound:
    bound: dict[str, Any] | Outcome
    try:
        if case.refusal:
            raise NotApplicable(case.refusal)
        bound = evaluator.bind(case.record)
        # The mark keeps a result of today from passing for one on the former record, which says less.
        digest = _digest(case.partial, bound, 2) if case.former else _digest(case.partial, bound)
    except Exception as error:
        bound = failure(error)
        if case.failed and isinstance(bound, Skipped) and bound.missing in ("output", "$.output"):
            bound = Failed(NO_ANSWER)  # as a skip, an outage would leave the monitor looking healthy
        digest = _digest(case.partial, repr(bound))
    return digest, bound


def _former_digest(evaluator: Evaluator, case: Case) -> int | None:
    try:
        return _digest(case.partial, evaluator.bind(case.former)) if case.former else None
    except Exception:
        return None


def assess_now(evaluator: Evaluator, case: Case) -> Assessment:
    if (bound := bind(evaluator, case)) is None:
        return None
    digest, inputs = bound
    return digest, evaluator.attempt_now(inputs) if isinstance(inputs, dict) else inputs


async def assess(evaluator: Evaluator, case: Case, *, timeout_s: float | None = None) -> Assessment:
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
