"""Batches in order of hash are read many at once, and each is still as the store has it when its turn comes."""

import asyncio

import pytest

from spanjudge.config import load_config
from spanjudge.scheduler import loading, pipeline, read_ahead
from spanjudge.scheduler.loading import Loader
from spanjudge.scheduler.selection import sampled_units
from spanjudge.storage.annotations import Annotation
from spanjudge.storage.sampling import ALL_TIME
from tests.otlp import log_record, span
from tests.scheduler.configs import GROUNDED, KEYWORD, answer, answers, configure


@pytest.fixture
def reads(monkeypatch):
    """How many units each read of content had."""
    found, stored_units = [], loading.StoredUnits

    def noted(reader, unit, keys, *values, **options):
        stored = stored_units(reader, unit, keys, *values, **options)
        found.append(len(keys))
        return stored

    monkeypatch.setattr(loading, "StoredUnits", noted)
    return found


def test_a_judged_backfill_reads_as_many_batches_at_once_as_it_may_hold(project, judge, reads, monkeypatch):
    monkeypatch.setattr(pipeline, "JUDGED_AT_ONCE", 8)
    monkeypatch.setattr(read_ahead, "SPANS_AT_ONCE", 10)
    configure(project, GROUNDED, judge=judge, scope="trace")
    project.send(*answers(13))

    (first,), (again,) = (project.cli("backfill", "m", "--json").json for _ in range(2))

    assert (first["scored"], again["already_done"], judge.calls) == (13, 13, 13)
    assert reads == [2, 8, 3] * 2


def batches(project, change=lambda: None):
    """Load the units four at a time, with a change after two batches. Each is compared with a read of its own."""

    async def records(loader, keys):
        parts = [part async for _, part in loader.parts(evaluator, keys)]
        return [
            (unit.key, target.record, unit.digests.get(evaluator.version_key, {}).get((target.seq, None)))
            for part in parts
            for unit in part
            for target in unit.targets
        ]

    async def run():
        loader, found = Loader(project.store, [evaluator], order), []
        for start in range(0, len(keys), 4):
            if start == 8:
                found.append(await records(Loader(project.store, [evaluator]), keys[8:]))
                await asyncio.to_thread(change)
            some = keys[start : start + 4]
            assert await records(loader, some) == await records(Loader(project.store, [evaluator]), some)
        return [*found, await records(Loader(project.store, [evaluator]), keys[8:])]

    (evaluator,) = load_config(None).evaluators_of("m")
    units = sampled_units(project.store.reader, evaluator, through=2**62, window=ALL_TIME, rate=1, by_hash=False)
    order, keys = units["key"], units["key"].to_pylist()
    return asyncio.run(run())


def late_span(project):
    project.send(span(trace_id=12, parent_id=1, session_id="s12"))


def new_turn(project):
    project.send(answer(99, session_id="s12"))


def late_log(project):
    project.send_logs(log_record("gen_ai.choice", {"message": {"content": "Late"}}, trace_id=12, span_id=1))


def erasure(project):
    project.cli("delete", "--where", f"trace_id = '{12:032x}'", "--yes")


def verdict(project):
    project.store.annotate([Annotation(name="ok", scope="trace", trace_id=f"{12:032x}", score=0, annotator="code")])


def other_run(project):
    project.cli("backfill", "m")


CHANGES = {"span": [late_log, erasure], "trace": [late_span, verdict, other_run], "session": [new_turn, erasure]}
SLOW = [pytest.param(scope, change, marks=pytest.mark.slow) for scope, own in CHANGES.items() for change in own]


@pytest.mark.parametrize(("scope", "change"), [("trace", erasure), *SLOW])
def test_a_unit_that_changes_after_it_was_read_ahead_is_read_again(project, reads, scope, change):
    where = "annotations.ok.score IS NULL" if change is verdict else None
    mapping = {"output": "output" if scope == "span" else "spans"}
    configure(project, KEYWORD | {"input_mapping": mapping}, scope=scope, where=where)
    project.send(*(answer(n, session_id=f"s{n}") for n in range(1, 12)))
    project.send(span(trace_id=12, span_id=1, session_id="s12", attributes={"gen_ai.system": "openai"}))

    before, after = batches(project, lambda: change(project))

    assert before != after
    assert 8 in reads
    assert (1 in reads) is (change is not other_run)  # and only that one


def test_units_that_are_larger_than_the_first_are_read_fewer_at_a_time(project, reads, monkeypatch):
    monkeypatch.setattr(loading, "SPANS_AT_ONCE", 20)
    configure(project, scope="trace")
    project.send(*answers(4))
    project.send(*answers(16, first=5), *(span(trace_id=n, parent_id=1) for n in range(5, 21)))

    batches(project)

    assert reads[:3] == [4, 4, 8]  # the first batch by each loader, and then half of the 16 that are left
