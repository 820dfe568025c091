"""What the writer keeps out of the tables, redacted text and erased traces, and then out of the inbox's file too."""

import time
from pathlib import Path

import pyarrow as pa

from spanjudge.privacy.policy import Redaction, read_policy
from spanjudge.privacy.pseudonyms import StorageRedactor, id_key
from spanjudge.privacy.redaction import redactor
from spanjudge.privacy.stores import shrink
from spanjudge.privacy.tombstones import Tombstones
from spanjudge.storage.folder import Folder
from spanjudge.storage.pseudonyms import existing_id_key
from spanjudge.storage.schema import with_column
from spanjudge.storage.topics import TopicStore

SCRUB_EVERY_S = 2
SCRUB_UNDER_BYTES = 32 << 20  # scrubbing copies what still waits, and holds senders up for that long


def storage_redactor(folder: Folder, backup: Path | None = None) -> StorageRedactor | None:
    """A read-only folder that has no key yet leaves it to its `backup` to make one."""
    policy = read_policy(folder)
    redaction = policy.redaction
    if redaction is None or redaction.before != "storage":
        return None
    key = existing_id_key(folder.path) or id_key(backup if backup and folder.read_only else folder.path)
    return StorageRedactor(redactor(redaction), redactor(Redaction(redaction.rules)), key, frozenset(policy.own_ids()))


def redacted_annotations(rows: pa.Table, redact: StorageRedactor | None) -> pa.Table:
    if redact is None:
        return rows
    for name in ("label", "explanation", "metadata", "session_id"):
        hide = redact.id if name == "session_id" else redact.text
        texts = pa.array([text and hide(text) for text in rows[name].to_pylist()], pa.string())
        rows = with_column(rows, name, texts)
    return rows


class PrivacyFilter:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._tombstones, self._topics = Tombstones(folder), TopicStore(folder.path)
        self._is_clean: bool | None = None  # unknown at first: the last writer may have died before it scrubbed
        self._scrubbed_at = 0.0

    def redactor(self) -> StorageRedactor | None:
        """For the next batch."""
        if redact := storage_redactor(self._folder):
            self.scrub_soon()
        return redact

    @property
    def has_screened(self) -> bool:
        """Whether it has kept out something that the inbox's file may still hold."""
        return self._is_clean is False

    def scrub_soon(self) -> None:
        self._is_clean = False

    def without_erased(self, rows: pa.Table) -> pa.Table:
        # A topic's label may have been chosen just before an erasure withdrew it.
        if "label" in rows.column_names and (relabelled := self._topics.relabelled(rows)) is not rows:
            self.scrub_soon()
            rows = relabelled
        if (erased := self._tombstones.among(rows)) is None:
            return rows
        self.scrub_soon()
        return erased.remove_from(rows)

    def scrub_inbox(self, *, now: bool) -> None:
        """Wipe the requests that were screened from the inbox's free pages and log. No write may be under way."""
        if self._is_clean is None:
            self._is_clean = self.redactor() is None and not self._tombstones.exist()
        due = now or time.monotonic() - self._scrubbed_at > SCRUB_EVERY_S
        if due and not self._is_clean and self._folder.inbox.progress().waiting_bytes < SCRUB_UNDER_BYTES:
            self._scrubbed_at = time.monotonic()
            shrink(self._folder.inbox.database)
            self._is_clean = True
