import asyncio
import sys
import threading
import time
from contextlib import suppress

import pytest
from opentelemetry.sdk.trace import TracerProvider

from spanjudge import Store, UsageError, exact_match, get_experiment, run_eval_suite, run_experiment

CASES = [{"input": text, "expected": text} for text in ("before", "hang", "after")]
released = threading.Event()


@pytest.fixture(autouse=True)
def _hung_threads_end():
    released.clear()
    yield
    released.set()


def blocks(input):
    if input == "hang":
        released.wait()
    return input


async def awaits(input):
    return await asyncio.sleep(1_000 * (input == "hang"), input)


async def ignores_cancellation(input):
    with suppress(asyncio.CancelledError):
        await awaits(input)
    return input


@pytest.mark.parametrize("errors", [None, ConnectionError])
@pytest.mark.parametrize("task", [blocks, awaits, ignores_cancellation, lambda input: awaits(input)])
def test_a_hung_task_is_an_error_with_no_score_and_the_rest_go_on(task, errors, tmp_path):
    ran = run_experiment(CASES, task, [exact_match()], timeout=0.4, rate_limit_errors=errors, store=tmp_path)

    rows = get_experiment(ran).rows()
    assert [(row["output"], row["error"], row["eval.exact_match.score"]) for row in rows] == [
        ("before", None, 1),
        (None, "TimeoutError: timed out after 0.4s", None),
        ("after", None, 1),
    ]


def test_an_answer_that_blocked_the_loop_past_the_limit_is_dropped():
    async def target(input):
        return time.sleep(0.1) or input

    assert run_eval_suite("late", CASES[:1], target, [exact_match()], timeout="20ms").invalid == 1


@pytest.mark.parametrize("is_async", [False, True])
def test_a_timed_task_keeps_its_own_errors_and_spans(is_async, tmp_path):
    provider = TracerProvider(shutdown_on_exit=False)

    def task(input):
        provider.get_tracer("app").start_span("step").end()
        if input == "hang":
            raise TimeoutError("the database is slow")
        sys.exit(3)

    async def async_task(input):
        return task(input)

    ran = run_experiment(
        CASES[:2], async_task if is_async else task, timeout=60, tracer_provider=provider, store=tmp_path
    )

    assert [run.error for run in ran.runs.values()] == ["SystemExit: 3", "TimeoutError: the database is slow"]
    assert Store(tmp_path).rows("SELECT count(*) AS n FROM spans WHERE name = 'step'") == [{"n": 2}]


def test_a_suite_in_the_config_times_its_target(project):
    project.write("hangs.py", "import time\n\ndef answer(text): return time.sleep(20 * (text == 'hang')) or text\n")
    project.configure("""
        evaluators: {kept: {use: contains_keyword, keyword: a}}
        suites: {one: {cases: [{input: hang}, {input: a}], target: "hangs:answer", evaluators: [kept], timeout: 500ms}}
    """)

    (summary,) = project.cli("test", "--json", code=3).json

    assert (summary["passed"], summary["failed"], summary["invalid"]) == (1, 0, 1)


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), float("inf"), True, "soon"])
def test_a_timeout_that_is_no_length_of_time_is_refused(timeout):
    with pytest.raises(UsageError, match=r"timeout|duration"):
        run_eval_suite("bad", CASES, blocks, [exact_match()], timeout=timeout)
