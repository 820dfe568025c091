"""What an experiment's evaluators need from the store: how it reads spans, its redaction, and a cache of replies."""

from collections.abc import Sequence
from typing import Any

import msgspec

from spanjudge.privacy.policy import Policy, read_policy
from spanjudge.scheduler.redaction import redact_records
from spanjudge.scheduler.spending.reply_cache import KeptReply, Replies
from spanjudge.workspace.operations import Service, operation

# A client can claim any reply for any question. Monitors trust their cache, so clients have keys of their own.
_OF_CLIENTS = "client/"


class JudgingService(Service):
    @operation("read", catch_up=False, in_front=True)
    def reading(self) -> dict[str, Any]:
        """The config's `attributes` and `prices`, by which spans fill their columns."""
        policy = read_policy(self.workspace.store.folder)
        return {"attributes": policy.attributes, "prices": msgspec.to_builtins(policy.prices)}

    def policy(self) -> Policy:
        """A client gets no redaction rules, since their patterns may spell out what they hide."""
        if self.workspace.client:
            return msgspec.convert(self.reading(), Policy)
        return read_policy(self.workspace.store.folder)

    @operation("read", catch_up=False, time_limit=True)
    def redact(self, records: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """Copies of the records, as a monitor's judge would get them."""
        redact_records(self.workspace.store.folder, copies := [*map(dict, records)])
        return copies

    @operation("read", catch_up=False, in_front=True)
    def find_reply(self, key: str) -> str | None:
        """A judge's reply that a client has kept."""
        return Replies(self.workspace.store.folder).get(_OF_CLIENTS + key)

    @operation("experiment", catch_up=False)
    def keep_replies(self, replies: Sequence[KeptReply]) -> None:
        """Each is erased with any of its traces, and expires like a span that arrives now."""
        cache = Replies(self.workspace.store.folder)
        for key, reply, trace_ids in replies:
            cache.put(_OF_CLIENTS + key, reply, trace_ids, None)
