"""The server's evaluation process: runs the live lanes, pacing, alerts and forwarding until it is told to stop."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from spanjudge.errors import SpanjudgeError
from spanjudge.scheduler.alerts.spec import AlertSpec
from spanjudge.scheduler.alerts.states import forget_others, watched
from spanjudge.scheduler.alerts.watch import Watch
from spanjudge.scheduler.forwarding.spec import ForwardSpec
from spanjudge.scheduler.lanes import Lane
from spanjudge.scheduler.live import LiveLane
from spanjudge.scheduler.pipeline import Engine, Pipeline, running
from spanjudge.scheduler.spending.pacer import PACE_EVERY_S, Pacer
from spanjudge.store import Store

FINISH_WITHIN_S = 2  # calls under way when it stops are paid for, so they get a moment to end
WATCH_EVERY_S = 1  # an alert looks less often, and only sends what waits in between
AFTER_FAULT_S = 10

log = logging.getLogger(__name__)

Chore = tuple[Callable[[], Awaitable[None]], float]  # a step, and the seconds between two


@dataclass(frozen=True)
class Plan:
    """What the evaluation process takes from the config."""

    lanes: Sequence[Lane]
    alerts: Mapping[str, AlertSpec]
    forward: ForwardSpec | None


async def run_plan(store: Store, plan: Plan, stop: asyncio.Event) -> None:
    async with running(store) as engine:
        live = [LiveLane(Pipeline(engine, lane)) for lane in plan.lanes]
        stepping = [asyncio.create_task(_repeat(*chore)) for chore in chores(engine, plan, live)]
        stepping += [asyncio.create_task(lane.run()) for lane in live]
        try:
            await stop.wait()
        finally:
            for task in stepping:
                task.cancel()
            await asyncio.gather(*stepping, return_exceptions=True)
            await asyncio.gather(*(lane.finish(FINISH_WITHIN_S) for lane in live))


def chores(engine: Engine, plan: Plan, live: Sequence[LiveLane]) -> list[Chore]:
    """What goes on beside the lanes. Call it before they first step."""
    reader, state = engine.store.reader, engine.state
    found: list[Chore] = [(Pacer(state, live).step, PACE_EVERY_S)]
    forget_others(state, plan.alerts, plan.lanes)
    for name, spec, lane in watched(plan.alerts, plan.lanes):
        found.append((Watch(reader, state, name, spec, lane).step, min(spec.every, WATCH_EVERY_S)))
    if plan.forward:
        from spanjudge.scheduler.forwarding.forwarder import FORWARD_EVERY_S, Forwarder  # and with it protobuf

        found.append((Forwarder(reader, state, plan.forward).step, FORWARD_EVERY_S))
    else:
        for topic in ("forwarded", "forward_error"):
            state.set_note(topic, "", None)
    return found


async def _repeat(step: Callable[[], Awaitable[None]], every_s: float) -> None:
    while True:
        await asyncio.sleep(every_s)
        try:
            await step()
        except Exception as error:
            log.error("%s failed: %s", step.__qualname__, error, exc_info=not isinstance(error, SpanjudgeError))
            await asyncio.sleep(AFTER_FAULT_S)
