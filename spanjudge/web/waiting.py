"""Requests that wait for a judge or a search. They keep no other kind waiting, and end when their sender leaves."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from fastapi import HTTPException, Request

from spanjudge.server.worker import call_method
from spanjudge.web.workspace import FrontWorkspace

T = TypeVar("T")


async def while_wanted(request: Request, method: Callable[..., T], *arguments: object, **named: object) -> T:
    """Call a service's method in a worker, which is killed if the client leaves. The body must have been read."""
    workspace: FrontWorkspace = request.app.state.workspace
    service = method.__module__.rpartition(".")[2]
    call = workspace.workers.call(
        f"waiting for {service}", partial(call_method, service, method.__name__, arguments, named)
    )
    work, left = asyncio.create_task(call), asyncio.create_task(_departure(request))
    try:
        done, _ = await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
    finally:
        work.cancel()
        left.cancel()
    if work not in done:
        raise HTTPException(499, "the request was cancelled")
    result: T = work.result()
    return result


async def _departure(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
