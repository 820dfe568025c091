"""Carries a worker's questions from a Ray task to the command, since a task cannot call its driver."""

import asyncio
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from spanjudge.execution.processes import Answer

MAX_WAITING = 1_000_000  # questions; the workers' own concurrency is the real bound


class _Mailbox:
    """A Ray actor. Each call to a worker has its own questions."""

    def __init__(self) -> None:
        self._questions: defaultdict[str, asyncio.Queue[tuple[int, bytes] | None]] = defaultdict(asyncio.Queue)
        self._answers: defaultdict[str, list[asyncio.Future[bytes]]] = defaultdict(list)

    async def ask(self, call: str, question: bytes) -> bytes:
        self._questions[call].put_nowait((len(self._answers[call]), question))
        self._answers[call].append(answer := asyncio.get_running_loop().create_future())
        return bytes(await answer)

    async def next_question(self, call: str) -> tuple[int, bytes] | None:
        return await self._questions[call].get()

    async def answer(self, call: str, number: int, answer: bytes) -> None:
        self._answers[call][number].set_result(answer)

    async def end(self, call: str) -> None:
        self._questions.pop(call, asyncio.Queue()).put_nowait(None)
        for answer in self._answers.pop(call, ()):
            answer.cancel()


class Relay:
    def __init__(self) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        self._mailbox: Any = ray.remote(num_cpus=0, max_concurrency=MAX_WAITING, scheduling_strategy=here)(
            _Mailbox
        ).remote()

    @asynccontextmanager
    async def to(self, answer: Answer) -> AsyncIterator[Answer]:
        """A stand-in for `answer` that can be sent to a task, and works until the block ends."""
        mailbox, call = self._mailbox, uuid.uuid4().hex

        async def ask(question: bytes) -> bytes:
            return bytes(await mailbox.ask.remote(call, question))

        async def reply(number: int, question: bytes) -> None:
            mailbox.answer.remote(call, number, await answer(question))

        async def listen() -> None:
            async with asyncio.TaskGroup() as replies:
                while asked := await mailbox.next_question.remote(call):
                    replies.create_task(reply(*asked))

        listening = asyncio.create_task(listen())
        try:
            yield ask
        finally:
            listening.cancel()
            mailbox.end.remote(call)
