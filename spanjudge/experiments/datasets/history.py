"""A dataset's versions, as one transaction reads and writes them."""

import sqlite3
from collections.abc import Collection, Sequence
from functools import cached_property

from spanjudge.errors import Conflict, UsageError
from spanjudge.experiments.database import now, to_json
from spanjudge.experiments.datasets.versions import Addition, ExampleRow
from spanjudge.text import plural

# Takes a name, a version, an id or None, a limit and an offset.
EXAMPLES = """SELECT id, trace_id, content FROM version_examples LEFT JOIN places USING (seq)
              WHERE dataset = ?1 AND version = ?2 AND (?3 IS NULL OR id = ?3)
              ORDER BY coalesce(place, seq), seq LIMIT ?4 OFFSET ?5"""


class DatasetHistory:
    """`version` is the latest, and 0 for a dataset that does not exist."""

    def __init__(self, db: sqlite3.Connection, name: str) -> None:
        if not isinstance(name, str) or not name.strip():
            raise UsageError(f"a dataset's name must be text that is not blank, not {name!r:.60}")
        self.db, self.name = db, name
        (version,) = db.execute("SELECT max(version) FROM versions WHERE dataset = ?", (name,)).fetchone()
        self.version: int = version or 0

    @cached_property
    def latest(self) -> dict[str, ExampleRow]:
        """By id, as they were before this transaction."""
        return self._examples(self.version)

    def with_sources(self, rows: Sequence[ExampleRow]) -> list[ExampleRow]:
        """An example keeps its trace though a file leaves that column out, or it would outlive the trace's erasure."""
        query = "SELECT id, trace_id FROM examples WHERE dataset = ? AND trace_id IS NOT NULL ORDER BY seq"
        sources = dict(self.db.execute(query, (self.name,)))
        return [row if row.trace_id else row._replace(trace_id=sources.get(row.id)) for row in rows]

    def change(
        self, rows: Sequence[ExampleRow], remove: Collection[str], based_on: int | None, description: str | None = None
    ) -> Addition:
        """Make a version, unless nothing would differ."""
        fresh = [row for row in rows if self.latest.get(row.id) != row]
        outdated = [row.id for row in fresh if row.id in self.latest]
        self.refuse_unseen([*remove, *(row.id for row in fresh)], based_on)
        if fresh or remove or (description is not None and description != (self._description(self.version) or "")):
            self.write(remove=[*remove, *outdated], add=fresh, in_place=True)
            self.describe(description)
        added, unchanged = len(fresh) - len(outdated), len(rows) - len(fresh)
        return Addition(self.name, self.version, added, len(outdated), unchanged, removed=len(remove))

    def refuse_unseen(self, ids: Collection[str], based_on: int | None, *, description: bool = False) -> None:
        """Raise `Conflict` if one of these examples, or the description, has changed since that version."""
        if based_on is None or based_on == self.version:
            return
        if not based_on:
            raise Conflict(f"there is a dataset named {self.name!r:.80} already; choose another name")
        known = "SELECT 1 FROM versions WHERE dataset = ? AND version = ?"
        if not 0 < based_on < self.version or not self.db.execute(known, (self.name, based_on)).fetchone():
            raise Conflict(f"{self.name!r:.80} has no version {based_on}; it may have been renamed or deleted")
        seen = self._examples(based_on)
        changed = [f"the example {id!r:.80}" for id in ids if seen.get(id) != self.latest.get(id)]
        if description and self._description(based_on) != self._description(self.version):
            changed.append("the description")
        if changed:
            others = f" and {len(changed) - 1:,} more" * (len(changed) > 1)
            raise Conflict(
                f"someone has changed {changed[0]}{others} since version {based_on}, so nothing was saved; "
                f"look at version {self.version} first"
            )

    def write(self, *, remove: Collection[str], add: Sequence[ExampleRow], in_place: bool) -> None:
        """With `in_place`, a row whose id is also removed stands where that one stood."""
        description, self.version = self._description(self.version), self._last_used() + 1
        self.db.execute("INSERT INTO versions VALUES (?, ?, ?, ?)", (self.name, self.version, description, now()))
        gone = self.db.execute(
            """UPDATE examples SET removed = ?
               WHERE dataset = ? AND removed IS NULL AND id IN (SELECT value FROM json_each(?))
               RETURNING id, coalesce((SELECT place FROM places WHERE places.seq = examples.seq), seq)""",
            (self.version, self.name, to_json(list(remove))),
        )
        places = dict(gone.fetchall())
        insert = "INSERT INTO examples (dataset, added, id, trace_id, content) VALUES (?, ?, ?, ?, ?)"
        for row in add:
            seq = self.db.execute(insert, (self.name, self.version, *row)).lastrowid
            if in_place and row.id in places:
                self.db.execute("INSERT INTO places VALUES (?, ?)", (seq, places[row.id]))

    def describe(self, description: str | None) -> str | None:
        """Set the latest version's description, if one is given, and return it."""
        update = "UPDATE versions SET description = coalesce(?, description) WHERE dataset = ? AND version = ?"
        self.db.execute(update, (description, self.name, self.version))
        return self._description(self.version)

    def rename(self, to: str) -> None:
        """If another dataset had that name, the versions are renumbered to follow its last."""
        if to == self.name:
            return
        (other := DatasetHistory(self.db, to)).refuse_unseen((), based_on=0)
        self._retire()
        (first,) = self.db.execute("SELECT min(version) FROM versions WHERE dataset = ?", (self.name,)).fetchone()
        values = (to, self.name, max(other._last_used() + 1 - first, 0))
        for table in ("versions", "experiments"):
            self.db.execute(f"UPDATE {table} SET dataset = ?1, version = version + ?3 WHERE dataset = ?2", values)
        self.db.execute(
            "UPDATE examples SET dataset = ?1, added = added + ?3, removed = removed + ?3 WHERE dataset = ?2", values
        )

    def delete(self, *, with_experiments: bool, based_on: int | None) -> None:
        """`task_traces` stays, so that erasing an example's trace still reaches the traces of its runs."""
        if based_on not in (None, self.version):
            raise Conflict(f"{self.name!r:.80} has changed since version {based_on}, so it was not deleted")
        own = "SELECT id FROM experiments WHERE dataset = ?"
        if not with_experiments and (count := len(self.db.execute(own, (self.name,)).fetchall())):
            raise Conflict(
                f"{plural(count, 'experiment')} ran on {self.name!r:.80}, and cannot be read without it; "
                "ask to delete its experiments too (--with-experiments)"
            )
        self._retire()
        self.db.execute(f"DELETE FROM runs WHERE experiment IN ({own})", (self.name,))
        for table in ("versions", "examples", "experiments"):
            self.db.execute(f"DELETE FROM {table} WHERE dataset = ?", (self.name,))

    def _retire(self) -> None:
        """A tab or a script may still hold a version of this name, and must not take a new dataset for it."""
        self.db.execute("INSERT OR REPLACE INTO retired VALUES (?, ?)", (self.name, self._last_used()))

    def _last_used(self) -> int:
        (retired,) = self.db.execute("SELECT max(version) FROM retired WHERE dataset = ?", (self.name,)).fetchone()
        return max(self.version, retired or 0)

    def _examples(self, version: int) -> dict[str, ExampleRow]:
        return {row[0]: ExampleRow._make(row) for row in self.db.execute(EXAMPLES, (self.name, version, None, -1, 0))}

    def _description(self, version: int) -> str | None:
        query = "SELECT max(description) FROM versions WHERE dataset = ? AND version = ?"
        description: str | None = self.db.execute(query, (self.name, version)).fetchone()[0]
        return description
