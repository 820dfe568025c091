"""What `/healthz` says. A backlog is healthy for as long as the writer works through it."""

import asyncio
import time
from contextlib import suppress

from spanjudge.errors import StorageUnavailable
from spanjudge.privacy.orders import is_erasing
from spanjudge.server.monitoring import Monitoring
from spanjudge.server.supervisor import Child
from spanjudge.storage.folder import Folder
from spanjudge.storage.inbox import Clock

LOOK_EVERY_S = 1
STUCK_AFTER_S = 12


class Health:
    """Answers from memory, since whatever holds up the writer could hold up a look at the inbox too."""

    def __init__(self, folder: Folder, writer: Child, monitoring: Monitoring, clock: Clock = time.monotonic) -> None:
        self._folder, self._writer, self._monitoring, self._clock = folder, writer, monitoring, clock
        self._written_seq, self._moved_at = -1, clock()

    def problem(self) -> str | None:
        """Why the server is not healthy, if it is not."""
        now, monitoring = self._clock(), self._monitoring
        if monitoring.live and not monitoring.process:
            return "the evaluation process is not running"
        for child in filter(None, (self._writer, monitoring.process)):
            if not child.ready.is_set():
                return f"the {child.name} process is starting"
            if now - child.heard_at > STUCK_AFTER_S:
                return f"the {child.name} process is stuck: it has not run for {now - child.heard_at:.0f} s"
        if now - self._moved_at > STUCK_AFTER_S:
            return f"the writer is stuck: requests wait, and it has stored none for {now - self._moved_at:.0f} s"
        return None

    async def watch(self) -> None:
        while True:
            with suppress(StorageUnavailable):
                await asyncio.to_thread(self.look)
            await asyncio.sleep(LOOK_EVERY_S)

    def look(self) -> None:
        folder = self._folder
        progress = folder.inbox.progress()
        if progress.written_seq != self._written_seq or progress.written_seq == progress.last_seq or is_erasing(folder):
            self._written_seq, self._moved_at = progress.written_seq, self._clock()
