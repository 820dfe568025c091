"""A server's cache of judges' replies, for an experiment that runs on a client."""

import asyncio
from collections.abc import Collection
from typing import TYPE_CHECKING

from spanjudge.errors import SpanjudgeError
from spanjudge.scheduler.spending.reply_cache import KeptReply

if TYPE_CHECKING:
    from spanjudge.store import Store

REPLIES_PER_UPLOAD = 100


class ServerReplies:
    """The event loop never waits for the network. A cache that cannot be used costs calls, and fails no evaluation."""

    def __init__(self, store: "Store") -> None:
        self._server = store.workspace.judging
        self._unsent: list[KeptReply] = []
        self._may_read = self._may_write = True
        self._turn = asyncio.Lock()

    async def get(self, key: str) -> str | None:
        reply = None
        try:
            if self._may_read:
                reply = await asyncio.to_thread(self._server.find_reply, key)
        except SpanjudgeError:
            self._may_read = False
        return next((each.reply for each in self._unsent if each.key == key), reply)

    def put(self, key: str, reply: str, trace_ids: Collection[str], seq: int | None) -> None:
        if self._may_write:
            self._unsent.append(KeptReply(key, reply, list(trace_ids)))

    async def flush(self) -> None:
        """Runs that end together share an upload."""
        async with self._turn:
            while some := self._unsent[:REPLIES_PER_UPLOAD]:
                try:
                    if self._may_write:
                        await asyncio.to_thread(self._server.keep_replies, some)
                except SpanjudgeError:  # as with a token that only reads
                    self._may_write = False
                del self._unsent[: len(some)]
