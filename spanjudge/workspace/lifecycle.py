"""How data comes and goes: import, erasure and backup."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from spanjudge.collector.checking import check
from spanjudge.collector.evaluations import may_hold_evaluations
from spanjudge.collector.importing import Imported, import_files
from spanjudge.collector.limits import BadRequest
from spanjudge.collector.logged_results import ImportedResult
from spanjudge.errors import SpanjudgeError, UsageError
from spanjudge.privacy.backup import back_up
from spanjudge.privacy.orders import ErasureOrder, erase
from spanjudge.storage.backup_log import read_log
from spanjudge.storage.inbox import Entry
from spanjudge.store import Store
from spanjudge.workspace.operations import Service, local_only, operation

if TYPE_CHECKING:
    from spanjudge.privacy.bucket_backup import Sent

AHEAD_BYTES = 128 << 20  # of the writer; well short of filling the inbox, which a server's senders need too


@dataclass(frozen=True)
class Selected:
    """What a filter selects for erasure."""

    traces: list[str]
    spans: list[str]  # these two: with results, and no trace
    sessions: list[str]
    span_count: int  # that are left of the traces, whether they match or not
    undecided: int  # traces and sessions of which too little is left to tell whether they match
    names_a_person: bool  # the filter asks for a user or a session
    buckets: list[str]  # the addresses of backups, which an erasure does not reach


class LifecycleService(Service):
    @operation("ingest", catch_up=False)
    def store_requests(self, requests: Sequence[Entry], *, wait: bool = False) -> None:
        """Store OTLP export requests, each span once. With `wait`, return when they can be queried."""
        inbox = self.workspace.store.folder.inbox
        inbox.put([entry for each in requests for entry in _entries(each, trusted=not self.workspace.is_served)])
        if wait or inbox.progress().waiting_bytes >= AHEAD_BYTES:
            self.workspace.catch_up()

    def import_files(self, paths: Iterable[Path], project: str | None = None) -> Imported:
        """Store the spans and results in files on this machine, under the config's redaction and retention."""
        workspace = self.workspace
        if not workspace.client:
            workspace.store.folder.require_writable()
        if has_policy := not workspace.client and (workspace.config_path or Path("spanjudge.yaml").exists()):
            workspace.apply_policy()
        imported = import_files(self.store_requests, self._store_results, paths, project)
        self.store_requests([], wait=True)
        if has_policy:
            workspace.store.writer.write_if_free(through=0, expire=True)
        return imported

    def _store_results(self, results: list[ImportedResult]) -> None:
        annotations = self.workspace.annotations
        of_monitors = any("version" in each or "monitor" in each for each in results)
        (annotations.restore if of_monitors else annotations.add_imported)(results)
        self.store_requests([])  # which lets the writer keep up

    @operation("admin")
    def select(self, where: str) -> Selected:
        """What `erase` would need to be given to erase every trace that has a matching span."""
        from spanjudge.privacy.matching import matching  # which loads the filter's parser

        found = matching(self.workspace.reader, where)
        order = found.order
        buckets: list[str] = []
        with suppress(SpanjudgeError):  # a damaged log must not stand in the way of an erasure
            buckets = list(read_log(self.workspace.store.folder.path).known)
        return Selected(
            order.traces, order.spans, order.sessions, found.spans, found.undecided, found.names_a_person, buckets
        )

    @operation("admin")
    def erase(self, traces: list[str], spans: list[str], sessions: list[str]) -> None:
        """Erase traces for good, with all that was made from them, and the results of some spans and sessions."""
        erase(self.workspace.store.folder, ErasureOrder(traces, spans, sessions), self.workspace.catch_up)

    @local_only("a backup is a copy on the server's own disk; run it there, with --data")
    def back_up(self, target: Path) -> None:
        self.workspace.store.folder.require_local()
        back_up(self.workspace.store.folder, target)
        Store(target).workspace.catch_up()  # so that the copy can be read where it cannot be written

    @local_only("run it on the server's machine, with --data, or give its config a `backup:` section")
    def back_up_to_bucket(self, url: str) -> "Sent":
        from spanjudge.privacy.bucket_backup import back_up_to_bucket

        return back_up_to_bucket(self.workspace.store.folder, url, self.workspace.catch_up)


def _entries(request: Entry, *, trusted: bool) -> list[Entry]:
    """A client has checked it too, but what the writer cannot decode must never be acknowledged."""
    if trusted and (request.table == "annotations" or not may_hold_evaluations(request.body)):
        return [request]
    if request.table == "annotations" or request.encoding == "arrow":
        raise UsageError("an export request holds spans or logs, as protobuf or JSON")
    try:
        return check(request.body, request.table, request.encoding, imported=request.imported).entries
    except BadRequest as error:
        raise UsageError(str(error)) from None
