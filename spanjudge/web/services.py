"""What the pages and the API may use of the running server."""

from dataclasses import dataclass

from spanjudge.scheduler.state import State
from spanjudge.store import Store
from spanjudge.web.children import Child
from spanjudge.web.monitoring import Monitoring

STUCK_AFTER_S = 30


@dataclass(frozen=True)
class Services:
    store: Store
    state: State
    monitoring: Monitoring
    writer: Child

    def problem(self) -> str | None:
        """Why the server is not healthy, if it is not."""
        for child in (self.writer, self.monitoring.process):
            if child and not child.ready.is_set():
                return f"the {child.name} process is starting"
        inbox = self.store.folder.inbox
        if (waited_s := inbox.clock() - inbox.progress().reached_s) > STUCK_AFTER_S:
            return f"the writer is stuck: a request has waited {waited_s:.0f} s in the inbox"
        return None
