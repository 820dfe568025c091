"""The server's evaluation process: runs the live evaluators, pacing, alerts and forwarding until it is told to stop."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from spanjudge.alerts.forwarding.spec import ForwardSpec
from spanjudge.alerts.spec import AlertSpec
from spanjudge.alerts.states import forget_others, watched, with_stand_ins
from spanjudge.alerts.watch import Watch
from spanjudge.errors import SpanjudgeError
from spanjudge.evaluators.draining import Drain
from spanjudge.scheduler.live import LiveEvaluator
from spanjudge.scheduler.live_monitors import LiveMonitors
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.pipeline import Engine, running
from spanjudge.scheduler.spending.pacer import PACE_EVERY_S, Pacer
from spanjudge.server.unqueued import LOOK_EVERY_S, Unqueued
from spanjudge.store import Store

FINISH_WITHIN_S = 2  # calls under way when it stops are paid for, so they get a moment to end
DELIVER_EVERY_S = 1
AFTER_FAULT_S = 10

log = logging.getLogger(__name__)

PeriodicTask = tuple[Callable[[], Awaitable[None]], float]  # a step, and the seconds between two


@dataclass(frozen=True)
class Plan:
    """What the evaluation process takes from the config."""

    evaluators: Sequence[MonitorEvaluator]
    alerts: Mapping[str, AlertSpec]
    forward: ForwardSpec | None


async def run_plan(store: Store, plan: Plan, stop: asyncio.Event, *, ready: Callable[[], None]) -> None:
    async with running(store) as engine:
        live = LiveMonitors(engine, plan.evaluators)
        drain = Drain()
        stepping = [asyncio.create_task(_repeat(*task)) for task in periodic_tasks(engine, plan, live.evaluators)]
        stepping.append(drain.start(live.run()))
        try:
            ready()
            await stop.wait()
        finally:
            drain.close()
            for task in stepping:
                task.cancel()
            await asyncio.gather(*stepping, return_exceptions=True)
            await live.finish(FINISH_WITHIN_S)


def periodic_tasks(engine: Engine, plan: Plan, live: Sequence[LiveEvaluator]) -> list[PeriodicTask]:
    """What goes on beside the evaluators. Call it before they first step."""
    reader, state = engine.store.reader, engine.state
    found: list[PeriodicTask] = [(Pacer(state, live).step, PACE_EVERY_S)]
    found += [(Unqueued(reader, state, each).step, LOOK_EVERY_S) for each in plan.evaluators]
    watchable = with_stand_ins(plan.alerts, plan.evaluators)
    forget_others(state, plan.alerts, watchable)
    for name, spec, evaluator in watched(plan.alerts, watchable):
        watch = Watch(reader, state, name, spec, evaluator)
        found += [(watch.look, spec.every), (watch.deliver, DELIVER_EVERY_S)]
    if plan.forward:
        from spanjudge.alerts.forwarding.forwarder import FORWARD_EVERY_S, Forwarder  # and with it protobuf

        found.append((Forwarder(reader, state, plan.forward).step, FORWARD_EVERY_S))
    else:
        state.forwarded.set(None)
        state.forward_error.set(None)
    return found


async def _repeat(step: Callable[[], Awaitable[None]], every_s: float) -> None:
    while True:
        await asyncio.sleep(every_s)
        try:
            await step()
        except Exception as error:
            log.error("%s failed: %s", step.__qualname__, error, exc_info=not isinstance(error, SpanjudgeError))
            await asyncio.sleep(AFTER_FAULT_S)
