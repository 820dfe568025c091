"""Evaluates single records for the API, on a loop of its own so that the one that acknowledges OTLP never waits."""

import asyncio
import threading
from collections import Counter
from contextlib import closing
from typing import Any

from spanjudge.evaluators.result import Failed, Outcome
from spanjudge.execution.pools import outcomes
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.pipeline import Engine, Pipeline
from spanjudge.scheduler.redaction import redact_for_judge
from spanjudge.storage.folder import Folder
from spanjudge.store import Store

KEPT_READY = 8  # evaluators, each of which may have worker processes
AT_ONCE = 256  # records


class OnDemand:
    """Nothing is stored. A cached reply is used, but a new one is not kept: no erasure could find it."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._loop: asyncio.AbstractEventLoop | None = None
        self._engines: dict[str, Engine] = {}  # by a judge's settings, so that an edit gives a new client
        self._pipelines: dict[str, Pipeline] = {}  # least recently used first
        self._in_use: Counter[str] = Counter()

    async def evaluate(self, evaluator: MonitorEvaluator, record: dict[str, Any]) -> Outcome:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=_run, args=(self._loop,), name="on-demand", daemon=True).start()
        return await asyncio.wrap_future(
            asyncio.run_coroutine_threadsafe(self._evaluate(evaluator, record), self._loop)
        )

    async def close(self) -> None:
        if self._loop is not None:
            for engine in list(self._engines.values()):
                await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(engine.close(), self._loop))
            self._loop.call_soon_threadsafe(self._loop.stop)

    async def _evaluate(self, evaluator: MonitorEvaluator, record: dict[str, Any]) -> Outcome:
        key = repr((evaluator.definition, evaluator.version, evaluator.caps))
        if self._in_use.total() >= AT_ONCE or (key not in self._in_use and len(self._in_use) >= KEPT_READY):
            return Failed("the server is evaluating as many records as it can; try again", retryable=True, waiting=True)
        pipeline = self._pipelines.pop(key) if key in self._pipelines else Pipeline(self._engine(evaluator), evaluator)
        self._pipelines[key] = pipeline
        self._in_use += {key: 1}
        try:
            await self._retire_one()
            redact_for_judge(self._folder, evaluator, [record])
            (outcome,) = await outcomes(pipeline.pool, [record], lambda _: pipeline.hooks(record))
        finally:
            self._in_use -= {key: 1}
        return outcome

    def _engine(self, evaluator: MonitorEvaluator) -> Engine:
        if (key := repr((evaluator.judge, evaluator.definition.judge))) not in self._engines:
            self._engines[key] = Engine(Store(self._folder.path), None)
        return self._engines[key]

    async def _retire_one(self) -> None:
        if len(self._pipelines) > KEPT_READY:
            pipeline = self._pipelines.pop(next(key for key in self._pipelines if key not in self._in_use))
            pipeline.engine.pools.remove(pipeline.pool)
            await asyncio.to_thread(pipeline.pool.close)


def _run(loop: asyncio.AbstractEventLoop) -> None:
    with closing(loop):
        loop.run_forever()
