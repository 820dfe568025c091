import asyncio
import contextvars
import signal
import subprocess
import sys

import pytest
import uvloop

from spanjudge import CoherenceEvaluator, Failed, create_evaluator
from spanjudge.evaluators.runner import run_each, run_sync


def test_results_keep_their_order_and_items_are_taken_only_when_there_is_room():
    in_hand, peak = set(), 0

    def items():
        for n in range(200):
            in_hand.add(n)
            yield n

    async def work(n):
        nonlocal peak
        for _ in range(20 - n % 7):
            await asyncio.sleep(0)
        peak = max(peak, len(in_hand))
        in_hand.remove(n)
        return -n

    assert run_sync(run_each(items(), work, concurrency=5)) == [-n for n in range(200)]
    assert peak == 5


def test_the_first_exception_cancels_the_rest_and_is_raised_as_it_is():
    cancelled = []

    async def work(n):
        if n == 2:
            raise KeyError(n)
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(n)

    with pytest.raises(KeyError):
        run_sync(run_each(range(100), work, concurrency=3))
    assert sorted(cancelled) == [0, 1]


def test_a_stray_cancellation_is_a_failure_and_not_a_hole_in_the_results():
    async def stray(output):
        raise asyncio.CancelledError

    assert [type(each) for each in create_evaluator(stray).evaluate_many([{"output": 1}] * 2)] == [Failed] * 2
    with pytest.raises(RuntimeError, match="cancelled"):
        run_sync(run_each([1], stray, concurrency=1))


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_the_sync_api_works_twice_and_inside_a_running_loop(server, run):
    evaluator = CoherenceEvaluator(server.judge())

    async def notebook():
        return [
            evaluator.evaluate(output="a"),
            await evaluator.async_evaluate(output="b"),
            evaluator.evaluate(output="c"),
        ]

    results = [evaluator.evaluate(output="d"), evaluator.evaluate(output="e"), *run(notebook())]

    assert [result.label for result in results] == ["coherent"] * 5


def test_context_and_exceptions_cross_into_and_out_of_a_nested_run():
    variable = contextvars.ContextVar("variable")

    async def inner():
        raise KeyError(variable.get())

    async def outer():
        variable.set("seen")
        run_sync(inner())

    with pytest.raises(KeyError, match="seen"):
        run_sync(outer())


INTERRUPTED = """
import asyncio, sys
from spanjudge import CoherenceEvaluator, LLM
from spanjudge.evaluators.runner import run_sync

async def work():
    await CoherenceEvaluator(LLM(model="m", base_url=sys.argv[1])).async_evaluate(output="a")
    try:
        print("started", flush=True)
        await asyncio.sleep(100)
    finally:
        print("cleaned up")

async def nested():
    run_sync(work())

loop = asyncio.new_event_loop()
try:
    loop.run_until_complete(nested()) if sys.argv[2] == "nested" else run_sync(work())
except KeyboardInterrupt:
    print("interrupted")
loop.close()
"""


@pytest.mark.parametrize("where", ["script", "nested"])
def test_ctrl_c_cancels_the_work_and_leaves_no_connection_open(server, where):
    prelude = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    command = [sys.executable, "-W", "error", "-c", prelude + INTERRUPTED, server.url, where]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "started\n"
        process.send_signal(signal.SIGINT)

        assert process.communicate() == ("cleaned up\ninterrupted\n", "")


KEPT = """
import asyncio, signal
from spanjudge import create_evaluator

signal.signal(signal.SIGINT, signal.default_int_handler)

async def score(n):
    if n == 4:
        signal.raise_signal(signal.SIGINT)
    await asyncio.sleep(100 if n in (1, 4) else 0)
    return n

finished = {}
try:
    create_evaluator(score).evaluate_many([{"n": n} for n in range(9)], concurrency=2, on_outcome=finished.setdefault)
except KeyboardInterrupt:
    print({position: outcome.result.score for position, outcome in finished.items()})
"""


def test_outcomes_that_were_finished_outlive_ctrl_c():
    assert (
        subprocess.check_output([sys.executable, "-W", "error", "-c", KEPT], text=True) == "{0: 0.0, 2: 2.0, 3: 3.0}\n"
    )


def test_an_async_listener_hears_of_skipped_and_failed_records_too():
    heard = {}

    async def listen(position, outcome):
        heard[position] = outcome

    outcomes = create_evaluator(lambda n: 1 / n).evaluate_many([{"n": 1}, {"n": 0}, {}], on_outcome=listen)

    assert heard == dict(enumerate(outcomes))


def test_importing_the_package_loads_no_heavy_library():
    heavy = {"openai", "pyarrow", "pandas", "numpy", "jsonschema", "jsonpath_ng", "genai_prices"}
    code = f"import sys, spanjudge.evaluators.spec; print(sorted(sys.modules.keys() & {heavy}))"

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
