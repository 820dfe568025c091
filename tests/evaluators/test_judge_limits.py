import asyncio
import itertools
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from spanjudge import CoherenceEvaluator, Failed, Scored
from spanjudge.evaluators.judge.hooks import OverBudget, judge_hooks
from spanjudge.evaluators.judge.limiter import Limiter
from spanjudge.evaluators.judge.settings import Limits
from tests.judge_server import JudgeServer, Reply, error, verdict

RECORD = {"output": "text"}


def records(count):
    return [{"output": f"text {n}"} for n in range(count)]


def after(seconds):
    return lambda request: time.sleep(seconds)


class Cache(dict):
    puts = 0

    def key(self, digest):
        return digest

    def put(self, key, reply):
        self[key] = reply
        self.puts += 1


class Meter:
    def __init__(self, allowed=100):
        self.allowed, self.settled = allowed, []

    async def reserve(self, max_cost_usd):
        self.allowed -= 1
        if self.allowed < 0:
            raise OverBudget("today's budget is spent")
        return max_cost_usd

    def settle(self, reservation, cost_usd, *, billed):
        self.settled.append((reservation, cost_usd, billed))


def test_concurrency_grows_while_the_provider_keeps_up_and_stops_at_the_ceiling(server):
    async def all_at_once(evaluator):
        await asyncio.gather(*map(evaluator.async_evaluate, records(60)))

    full = threading.Barrier(24, timeout=30)
    server.script(*[None] * 16, *[lambda _: (full.wait(), None)[1]] * 24)

    asyncio.run(all_at_once(CoherenceEvaluator(server.judge(limits={"concurrency": 24}))))

    assert (server.peak_concurrency, full.broken) == (24, False)


def test_threads_that_share_a_judge_share_its_ceiling(server):
    server.respond = after(0.02)
    evaluator = CoherenceEvaluator(server.judge(limits={"concurrency": 2}))

    with ThreadPoolExecutor(6) as threads:
        assert [result.score for result in threads.map(evaluator.evaluate, records(12))] == [1] * 12
    assert server.peak_concurrency <= 2


def test_a_provider_that_refuses_some_calls_loses_none(server):
    server.script(*[error(429, retry_after=0.01), None, None] * 20)

    assert all(isinstance(each, Scored) for each in CoherenceEvaluator(server.judge()).evaluate_many(records(60)))
    assert server.calls == 80


def test_retry_after_holds_back_that_judge_and_no_other(server):
    async def both(slow, other):
        waiting = asyncio.create_task(slow.async_evaluate(RECORD))
        while not server.calls:
            await asyncio.sleep(0.01)
        result = await other.async_evaluate(RECORD)
        return result.score, waiting.done(), server.calls

    server.script(error(429, retry_after=60))
    with JudgeServer() as second:
        assert asyncio.run(both(CoherenceEvaluator(server.judge()), CoherenceEvaluator(second.judge()))) == (
            1,
            False,
            1,
        )


@pytest.mark.parametrize("limits", [{"requests_per_minute": 1}, {"tokens_per_minute": 100}])
def test_a_stated_rate_holds_the_next_request_back(server, limits):
    async def two(evaluator):
        await evaluator.async_evaluate(RECORD)
        _, pending = await asyncio.wait([asyncio.create_task(evaluator.async_evaluate(RECORD))], timeout=0.2)
        return len(pending)

    assert (asyncio.run(two(CoherenceEvaluator(server.judge(limits=limits)))), server.calls) == (1, 1)


def test_waiting_for_a_turn_does_not_count_against_the_deadline(server, monkeypatch):
    async def wait_it_out(evaluator):
        task, real = asyncio.create_task(evaluator.async_evaluate(RECORD)), time.monotonic
        while not meter.settled:
            await asyncio.sleep(0.01)
        monkeypatch.setattr(time, "monotonic", lambda: real() + 100)
        return await task

    server.script(error(429, retry_after=100))
    with judge_hooks(meter=(meter := Meter())):
        assert asyncio.run(wait_it_out(CoherenceEvaluator(server.judge(timeout="60s")))).score == 1


def test_a_dripping_reply_ends_at_the_deadline(server):
    server.respond = Reply(verdict("coherent").body, drip_s=0.05)

    [failed] = CoherenceEvaluator(server.judge(timeout="100ms")).evaluate_many([RECORD])

    assert (failed.error[:9], failed.retryable) == ("timed out", True)


def test_identical_requests_make_one_call_and_each_use_is_noted(server):
    evaluator, cache = CoherenceEvaluator(server.judge(price={"input": 1, "output": 1})), Cache()

    with judge_hooks(cache=cache):
        outcomes = evaluator.evaluate_many([RECORD] * 5) + evaluator.evaluate_many([RECORD])

    paid, *free = (outcome.result.metadata for outcome in outcomes)
    assert (server.calls, len(cache), cache.puts) == (1, 1, 6)
    assert paid["cost_usd"] > 0
    assert all((each["cost_usd"], each["cached"]) == (0, True) for each in free)


def test_bad_replies_are_not_cached_and_other_settings_do_not_share_replies(server):
    cache = Cache()
    with judge_hooks(cache=cache):
        server.respond = verdict("coherent", finish_reason="content_filter")
        assert all(isinstance(each, Failed) for each in CoherenceEvaluator(server.judge()).evaluate_many([RECORD] * 3))
        assert (server.calls, cache) == (1, {})

        server.respond = None
        for model, temperature in itertools.product("ab", (0, 1)):
            CoherenceEvaluator(server.judge(model, temperature=temperature)).evaluate(RECORD)
    assert len(cache) == 4


def test_cancelling_the_call_that_others_share_hands_it_on(server):
    async def run(evaluator):
        first, second = (asyncio.create_task(evaluator.async_evaluate(RECORD)) for _ in range(2))
        while not server.calls:
            await asyncio.sleep(0.01)
        first.cancel()
        return (await second).score

    server.script(lambda request: server.closing.wait() and None)
    meter = Meter()
    with judge_hooks(cache=Cache(), meter=meter):
        assert asyncio.run(run(CoherenceEvaluator(server.judge(limits={"concurrency": 1})))) == 1
    assert [billed for *_, billed in meter.settled] == [True, True]


def test_every_request_is_reserved_and_settled_and_a_refused_reservation_waits(server):
    server.script(error(429, retry_after=0))
    judge, meter = server.judge(price={"input": 1, "output": 4}), Meter(allowed=2)

    with judge_hooks(meter=meter):
        scored, refused = CoherenceEvaluator(judge).evaluate_many(records(2), concurrency=1)

    (_, no_cost, refusal_billed), (reserved, cost, billed) = meter.settled
    assert (no_cost, refusal_billed, billed) == (None, False, True)
    assert reserved > cost == scored.result.metadata["cost_usd"]
    assert (refused.error, refused.waiting, refused.retryable) == ("today's budget is spent", True, True)
    assert (server.calls, judge.paused) == (2, None)


def test_a_refused_connection_is_not_billed():
    with JudgeServer() as gone:
        meter = Meter()
    with judge_hooks(meter=meter):
        CoherenceEvaluator(gone.judge()).evaluate_many([RECORD])

    assert meter.settled == [(None, None, False)] * 3


def test_calls_in_flight_fit_under_the_limit_on_open_files(server):
    script = f"""if True:
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 48))
        from spanjudge import LLM, CoherenceEvaluator, Scored
        judged = CoherenceEvaluator(LLM(model="m", base_url="{server.url}")).evaluate_many([dict(output="So.")] * 200)
        print(sum(isinstance(each, Scored) for each in judged), resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    """
    server.respond = lambda _: time.sleep(0.04)

    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["200", "48"]
    assert server.peak_concurrency <= 24


def test_requests_keep_their_order_when_a_slow_judge_turns_quick():
    limiter, order = Limiter(Limits(), slow_s=10), []

    async def ask(number):
        await limiter.turn(0)
        order.append(number)

    async def ask_all():
        limiter.succeeded(1, unforeseen_tokens=0)
        await ask(0)  # which puts the next turn off
        for _ in range(50):
            limiter.succeeded(0, unforeseen_tokens=0)
        await asyncio.gather(*map(ask, range(1, 200)))

    asyncio.run(ask_all())

    assert order == list(range(200))
