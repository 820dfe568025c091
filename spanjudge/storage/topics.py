"""The file of topics. All that it has from a trace is in a row with that trace's id, and goes with it.

A topic is the vectors of its examples. Its label has parts, each with the traces that it came from: a word and some
traces that used it, or one text that a judge was shown. When a part has no trace left, the label is withdrawn.
"""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import pyarrow as pa

from spanjudge.storage import compute as pc
from spanjudge.storage import layout
from spanjudge.storage.schema import with_column
from spanjudge.storage.sqlite import AMONG, Database, as_json

NamedBy = Literal["words", "judge"]

LABEL_KEYS = ["name", "label"]

_SCHEMA = """
    PRAGMA secure_delete = ON;
    CREATE TABLE IF NOT EXISTS fits (name TEXT PRIMARY KEY, "of" TEXT, embedder TEXT, judge TEXT, revision INTEGER);
    CREATE TABLE IF NOT EXISTS topics (
        id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT, label TEXT, named_by TEXT, "group" INTEGER);
    CREATE TABLE IF NOT EXISTS sources (
        topic INTEGER, part TEXT, trace_id TEXT, PRIMARY KEY (topic, part, trace_id)) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS examples (
        name TEXT, topic INTEGER, trace_id TEXT, seq INTEGER, are_ngrams INTEGER, vector BLOB);
    CREATE TABLE IF NOT EXISTS withdrawn (hash TEXT PRIMARY KEY, label TEXT) WITHOUT ROWID
"""


@dataclass(frozen=True)
class Fit:
    of: str
    embedder: str
    judge: str | None  # that serves the embedder
    revision: int = 0  # rises with every change to its examples or labels


@dataclass(frozen=True)
class StoredTopic:
    id: int
    label: str
    named_by: NamedBy | None  # None for a label that holds nobody's words
    group: int | None  # None if the last fit did not find it


@dataclass(frozen=True)
class Label:
    text: str | None  # with None, the topic is called by its number
    named_by: NamedBy | None
    sources: Mapping[str, Collection[str]]  # the traces of each part, beside those that it has already


@dataclass(frozen=True)
class TopicExample:
    topic: int  # a place among the fit's labels, or negative for none
    trace_id: str
    seq: int
    are_ngrams: bool
    vector: bytes


class TopicStore:
    """Until topics are saved there is no file."""

    def __init__(self, data: Path) -> None:
        self._path = data / layout.TOPICS

    @cached_property
    def database(self) -> Database:
        return Database(self._path, _SCHEMA, durable=True)

    def names(self) -> list[str]:
        rows = self.database.rows("SELECT name FROM fits ORDER BY 1") if self._path.exists() else []
        return [name for (name,) in rows]

    def fit(self, name: str) -> Fit | None:
        sql = 'SELECT "of", embedder, judge, revision FROM fits WHERE name = ?'
        rows = self.database.rows(sql, (name,)) if self._path.exists() else []
        return Fit(*rows[0]) if rows else None

    def topics(self, name: str) -> list[StoredTopic]:
        """Those of earlier fits too, since traces may still have their labels."""
        sql = 'SELECT id, label, named_by, "group" FROM topics WHERE name = ? ORDER BY id'
        return [StoredTopic(*row) for row in self.database.rows(sql, (name,))] if self._path.exists() else []

    def read(self, name: str) -> tuple[Fit, list[StoredTopic], list[tuple[bool, bytes, int]]]:
        """A fit that exists, with its topics and distinct examples, all of one revision."""
        sql = "SELECT DISTINCT are_ngrams, vector, topic FROM examples WHERE name = ?"
        while True:
            fit, topics, examples = self.fit(name), self.topics(name), self.database.rows(sql, (name,))
            assert fit
            if fit == self.fit(name):
                return fit, topics, examples

    def save(
        self,
        name: str,
        fit: Fit,
        topics: Sequence[tuple[Label, int]],
        examples: Sequence[TopicExample],
        erased_among: Callable[[Iterable[str]], Collection[str]],
    ) -> None:
        """Replace the fit with these labels, each in its group. A label that the name has had before keeps its id."""
        with self.database.transaction() as db:
            revision = earlier.revision + 1 if (earlier := self.fit(name)) else 0
            db.execute("REPLACE INTO fits VALUES (?, ?, ?, ?, ?)", (name, fit.of, fit.embedder, fit.judge, revision))
            db.execute('UPDATE topics SET "group" = NULL WHERE name = ?', (name,))
            db.execute("DELETE FROM examples WHERE name = ?", (name,))
            known = {topic.label: topic.id for topic in self.topics(name)}
            ids = {place: _put(db, name, label, group, known) for place, (label, group) in enumerate(topics)}
            db.executemany(
                "INSERT INTO examples VALUES (?, ?, ?, ?, ?, ?)",
                ((name, ids.get(e.topic, e.topic), e.trace_id, e.seq, e.are_ngrams, e.vector) for e in examples),
            )
            # An erasure sets its tombstones before it comes here, so it either shows now or comes after.
            _forget(db, erased_among(example.trace_id for example in examples))

    def forget(self, trace_ids: Collection[str]) -> None:
        with self.database.transaction() as db:
            _forget(db, trace_ids)

    def labels_in(self, annotations: pa.Table) -> set[tuple[str, str]]:
        """The name and label of each topic that these rows have."""
        are_ours = pc.is_in(annotations["name"], pa.array(self.names(), pa.string()))
        pairs = annotations.select(LABEL_KEYS).filter(are_ours).drop_null().group_by(LABEL_KEYS).aggregate([])
        return {(row["name"], row["label"]) for row in pairs.to_pylist()}

    def has_withdrawn(self) -> bool:
        return self._path.exists() and bool(self.database.rows("SELECT 1 FROM withdrawn LIMIT 1"))

    def relabelled(self, annotations: pa.Table) -> pa.Table:
        """With each withdrawn label replaced. The same object if there is none."""
        for name, label in self.labels_in(annotations) if self.has_withdrawn() else ():
            for (instead,) in self.database.rows("SELECT label FROM withdrawn WHERE hash = ?", (_hash(name, label),)):
                has_it = pc.and_(pc.equal(annotations["name"], name), pc.equal(annotations["label"], label))
                labels = pc.if_else(has_it.fill_null(False), instead, annotations["label"])
                annotations = with_column(annotations, "label", labels)
        return annotations

    def expire_examples(self, oldest_seq: int) -> int:
        with self.database.transaction() as db:
            if count := db.execute("DELETE FROM examples WHERE seq < ?", (oldest_seq,)).rowcount:
                db.execute("UPDATE fits SET revision = revision + 1")
        self.database.truncate_log()
        return count

    def expire_labels(self, in_use: Collection[tuple[str, str]]) -> None:
        """Drop each topic that has no example, unless its name and label are in use."""
        with self.database.transaction() as db:
            idle = db.execute("SELECT id, name, label FROM topics WHERE id NOT IN (SELECT topic FROM examples)")
            ids = as_json([id for id, name, label in idle.fetchall() if (name, label) not in in_use])
            db.execute(f"DELETE FROM sources WHERE topic {AMONG}", (ids,))
            db.execute(f"DELETE FROM topics WHERE id {AMONG}", (ids,))
        self.database.truncate_log()


def _put(db: sqlite3.Connection, name: str, label: Label, group: int, known: Mapping[str, int]) -> int:
    id = known.get(label.text or "") or db.execute("INSERT INTO topics (name) VALUES (?)", (name,)).lastrowid
    assert id
    # A label that was kept brings no sources. If it is no longer known, an erasure has withdrawn it meanwhile.
    named_by = label.named_by if label.sources or label.text in known else None
    text = label.text if label.text and named_by else _numbered(id)
    db.execute('UPDATE topics SET label = ?, named_by = ?, "group" = ? WHERE id = ?', (text, named_by, group, id))
    db.execute("DELETE FROM withdrawn WHERE hash = ?", (_hash(name, text),))  # other people have used those words since
    sources = ((id, part, trace_id) for part, trace_ids in label.sources.items() for trace_id in trace_ids)
    db.executemany("INSERT OR IGNORE INTO sources VALUES (?, ?, ?)", sources)
    return id


def _forget(db: sqlite3.Connection, trace_ids: Collection[str]) -> None:
    listed = (as_json(list(trace_ids)),)
    changed = db.execute(f"DELETE FROM examples WHERE trace_id {AMONG}", listed).rowcount
    orphaned = f"SELECT topic FROM sources GROUP BY topic, part HAVING min(trace_id {AMONG})"
    for id, name, label in db.execute(
        f"SELECT id, name, label FROM topics WHERE id IN ({orphaned})", listed
    ).fetchall():
        db.execute("REPLACE INTO withdrawn VALUES (?, ?)", (_hash(name, label), _numbered(id)))
        db.execute("UPDATE topics SET label = ?, named_by = NULL WHERE id = ?", (_numbered(id), id))
        db.execute("DELETE FROM sources WHERE topic = ?", (id,))
        changed = True
    db.execute(f"DELETE FROM sources WHERE trace_id {AMONG}", listed)
    if changed:
        db.execute("UPDATE fits SET revision = revision + 1")


def _numbered(id: int) -> str:
    return f"topic {id}"


def _hash(name: str, label: str) -> str:
    return hashlib.blake2b(json.dumps([name, label]).encode(), digest_size=16).hexdigest()
