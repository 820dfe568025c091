"""Workers on a Ray cluster: cases go out as Arrow batches, and assessments come back.

A Ray task runs no evaluator itself: it hands the call to an ordinary worker process on its node. So time limits, memory
limits and their error rows are those of a local run, and a lost task or node is never a record's fault: it is repeated.
"""

import asyncio
import os
import re
import secrets
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar
from unittest.mock import patch
from urllib.parse import urlsplit

import pyarrow as pa

from spanjudge.errors import SpanjudgeError, UsageError
from spanjudge.evaluators.draining import paid_call
from spanjudge.execution.assess import Case
from spanjudge.execution.batches import pack, unpack
from spanjudge.execution.definition import EvaluatorDefinition
from spanjudge.execution.processes import (
    Answer,
    LocalProcesses,
    StartProcesses,
    Work,
    WorkerDied,
    WorkerLost,
    no_answer,
)
from spanjudge.execution.ray_relay import Relay
from spanjudge.execution.shipping import copy_code

LOCAL = "local"
TESTED_RAY = "2.61.*"
CONNECT_TIMEOUT_S = 10
OBJECT_STORE_BYTES = 256 << 20  # of a local cluster; it holds only the batches under way

# A folder inside Ray's working folder. That one leads the path, where a user's `random.py` would break Ray's start.
_SHIPPED = "shipped-code"
_ANY_CLUSTER = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would have every worker install the project
}

T = TypeVar("T")


class RayProcesses:
    """One worker for each CPU of the cluster."""

    def __init__(self, definition: EvaluatorDefinition, version: str) -> None:
        import ray

        self._definition, self._version = definition, version
        self._task = ray.remote(num_cpus=1, max_retries=0)(_call_on_node)  # the pool settles its spend and repeats it
        self._relay = Relay() if definition.spec.python else None

    @property
    def count(self) -> int:
        import ray

        if not (cpus := int(ray.cluster_resources().get("CPU", 0))):
            raise SpanjudgeError("the Ray cluster has no CPUs: add a node that has some")
        return cpus

    async def call(self, function: Work[T], cases: Sequence[Case], answer: Answer, *, timeout_s: float) -> T:
        from ray.exceptions import RayError, RayTaskError

        try:
            async with paid_call(), self._relay.to(answer) if self._relay else nullcontext(no_answer) as ask:
                batch = pack(cases)
                returned: T = await self._task.remote(self._definition, self._version, function, batch, ask, timeout_s)
        except RayError as error:
            cause = getattr(error, "cause", None) or error
            if isinstance(cause, WorkerDied | TimeoutError):
                raise cause from None
            raise (SpanjudgeError if isinstance(error, RayTaskError) else WorkerLost)(
                f"{self._definition.name} could not run on the Ray cluster: {_last_line(cause)}\n"
                "Every node needs this version of spanjudge and the evaluator's libraries. The same command resumes."
            ) from None
        return returned

    def close(self) -> None:
        """Ray ends the workers when the connection closes."""


@contextmanager
def connected(address: str, definitions: Sequence[EvaluatorDefinition]) -> Iterator[StartProcesses]:
    """Join the cluster at an address, or start one for `local`, and ship the code of one config's definitions to it."""
    # Given nothing, Ray would start a cluster with its own defaults.
    if not re.fullmatch(r"local|auto|(ray://)?[^/]+:\d+", address):
        raise UsageError(f"--ray takes local, auto or HOST:PORT, such as 10.0.0.5:6379, not {address!r}")
    if find_spec("ray") is None:
        raise UsageError("--ray needs Ray: install spanjudge with its `ray` extra")
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, _ANY_CLUSTER))
        stack.enter_context(redirect_stdout(sys.stderr))  # Ray prints news of lost workers, which would spoil --json
        options = stack.enter_context(private_cluster()) if address == LOCAL else {}
        working_dir = stack.enter_context(TemporaryDirectory())
        (shipped := Path(working_dir, _SHIPPED)).mkdir()
        for folder in {definition.base_dir for definition in definitions if definition.spec.python}:
            copy_code(folder, shipped)

        import ray

        stack.callback(ray.shutdown)
        try:
            _knock(address)
            environment = {"working_dir": working_dir}
            ray.init(address, runtime_env=environment, log_to_driver=False, logging_level="error", **options)
        except (OSError, ImportError, RuntimeError, ValueError) as error:
            raise SpanjudgeError(f"cannot use the Ray cluster at {address!r}: {_last_line(error)}") from None
        yield RayProcesses


@contextmanager
def private_cluster() -> Iterator[dict[str, Any]]:
    """The options for a Ray node that, if started inside this block, stays on loopback and asks for a token."""
    settings = {
        # Despite its name, this works on Linux too. Without it Ray swaps 127.0.0.1 for the outward address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",  # or any user of this machine could run code as us
        "RAY_AUTH_TOKEN": secrets.token_hex(),
    }
    with (
        patch.dict(os.environ, _ANY_CLUSTER | settings),
        _ray_kept_to_this_machine(),
        TemporaryDirectory(prefix="ray-", dir="/tmp") as folder,  # the paths of its sockets must be short
        patch.dict(os.environ, RAY_TMPDIR=folder),
    ):
        yield {
            "include_dashboard": False,
            "object_store_memory": OBJECT_STORE_BYTES,
            "num_gpus": 0,
            "resources": {"TPU": 0},  # finding a TPU would lead to a metadata request too
        }


@contextmanager
def _ray_kept_to_this_machine() -> Iterator[None]:
    """Ray has no setting for these, so they change its private names. If one is gone, nothing starts."""
    with ExitStack() as stack:
        try:
            # Ray may have been imported, and have read its variable, already.
            stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", new=False))
            # Even with the dashboard and usage statistics off, that process asks cloud metadata services where it runs.
            stack.enter_context(patch("ray._private.node.Node.start_api_server"))
        except (AttributeError, ImportError) as error:
            raise SpanjudgeError(
                f"--ray local cannot keep this Ray on loopback and away from cloud metadata services, so "
                f"it was not started ({error}). Install 'ray=={TESTED_RAY}', or start a cluster and give its address."
            ) from None
        yield


def _knock(address: str) -> None:
    """Fail now if nothing listens there. Ray would keep trying for many minutes, deaf to Ctrl-C."""
    place = urlsplit(address if "://" in address else f"//{address}")
    if place.port:
        socket.create_connection((place.hostname, place.port), timeout=CONNECT_TIMEOUT_S).close()


def _last_line(error: BaseException) -> str:
    """Ray's messages may begin with a traceback."""
    return str(error).strip().rpartition("\n")[2] or type(error).__name__


# What follows runs on the nodes. Ray keeps a process for one job's tasks, so an evaluator is loaded once in each.

_on_node: dict[str, LocalProcesses] = {}


def _call_on_node(
    definition: EvaluatorDefinition,
    version: str,
    function: Work[T],
    batch: pa.RecordBatch,
    answer: Answer,
    timeout_s: float,
) -> T:
    if definition.name not in _on_node:
        shipped = replace(definition, base_dir=_enter_shipped_folder())
        _on_node[definition.name] = LocalProcesses(shipped, version, count=1)
    return asyncio.run(_on_node[definition.name].call(function, unpack(batch), answer, timeout_s=timeout_s))


@cache
def _enter_shipped_folder() -> Path:
    os.chdir(_SHIPPED)
    return Path.cwd()
