"""The server's evaluation process: runs every live lane until it is told to stop."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from spanjudge.scheduler.alerts.spec import AlertSpec
from spanjudge.scheduler.forward import ForwardSpec
from spanjudge.scheduler.lanes import Lane
from spanjudge.scheduler.live import LiveLane
from spanjudge.scheduler.pipeline import Pipeline, running
from spanjudge.store import Store

FINISH_WITHIN_S = 2  # calls under way when it stops are paid for, so they get a moment to end


@dataclass(frozen=True)
class Plan:
    """What the evaluation process takes from the config."""

    lanes: Sequence[Lane]
    alerts: Mapping[str, AlertSpec]
    forward: ForwardSpec | None


async def run_plan(store: Store, plan: Plan, stop: asyncio.Event) -> None:
    async with running(store) as engine:
        live = [LiveLane(Pipeline(engine, lane)) for lane in plan.lanes]
        stepping = [asyncio.create_task(lane.run()) for lane in live]
        try:
            await stop.wait()
        finally:
            for task in stepping:
                task.cancel()
            await asyncio.gather(*stepping, return_exceptions=True)
            await asyncio.gather(*(lane.finish(FINISH_WITHIN_S) for lane in live))
