"""Experiments and suites' runs as they are stored, and the baselines among them."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from typing_extensions import TypedDict

from spanjudge.errors import UnknownName
from spanjudge.experiments.database import erased_among, open_database
from spanjudge.experiments.stored import ExperimentRow, RunRow, StoredExperiment
from spanjudge.storage.sqlite import Database
from spanjudge.workspace.operations import Service, operation

_BY_ID_OR_NAME = "FROM experiments WHERE ?1 IN (id, name) ORDER BY id = ?1 DESC, seq DESC LIMIT 1"


class ListedExperiment(TypedDict):
    id: str
    name: str
    dataset: str
    dataset_version: int
    runs: int
    errors: int
    verdict: str | None  # a suite's
    created_at: str


class ExperimentService(Service):
    @operation("read", catch_up=False)
    def recent(self, dataset: str | None = None, *, limit: int = -1) -> list[ListedExperiment]:
        """Newest first."""
        with self._open() as database:
            rows = database.rows(
                """SELECT id, name, dataset, version, (SELECT count(*) FROM runs WHERE experiment = id),
                          (SELECT count(error) FROM runs WHERE experiment = id), verdict, created_at
                   FROM experiments WHERE ?1 IS NULL OR dataset = ?1 ORDER BY seq DESC LIMIT ?2""",
                (dataset, limit),
            )
        listed: list[Any] = [dict(zip(ListedExperiment.__annotations__, row, strict=True)) for row in rows]
        return listed

    @operation("read", catch_up=False)
    def load(self, id: str) -> StoredExperiment:
        """By its id, or else the newest of that name."""
        with self._open() as database:
            found = database.rows(
                f"""SELECT id, name, dataset, version, repetitions, description, metadata, evaluators, created_at
                    {_BY_ID_OR_NAME}""",
                (id,),
            )
            if not found:
                place = self.workspace.place
                raise UnknownName(f"there is no experiment {id!r:.80} in {place}; see `spanjudge experiment list`")
            about = ExperimentRow(*found[0])
            runs = [RunRow(*row[1:]) for row in database.rows("SELECT * FROM runs WHERE experiment = ?", (about.id,))]
        return StoredExperiment(about, self.workspace.datasets.examples(about.dataset, about.version), runs)

    @operation("read", catch_up=False)
    def stored_bytes(self, id: str) -> int:
        """The size of what `load` would read, which is 0 for an experiment that is not there."""
        with self._open() as database:
            ((size,),) = database.rows(
                f"""SELECT (SELECT total(length(CAST(output AS BLOB))) + total(length(CAST(results AS BLOB)))
                            FROM runs WHERE experiment = found.id)
                         + (SELECT total(length(CAST(content AS BLOB))) FROM version_examples
                            WHERE dataset = found.dataset AND version = found.version)
                    FROM (SELECT 1) LEFT JOIN (SELECT id, dataset, version {_BY_ID_OR_NAME}) found""",
                (id,),
            )
        return int(size)

    @operation("experiment", catch_up=False)
    def save(
        self,
        experiment: ExperimentRow,
        runs: Sequence[RunRow] = (),
        *,
        verdict: str | None = None,
        replaces: Sequence[str] | None = None,
    ) -> set[str]:
        """Of one that is stored already, only the evaluators and the runs can change.

        With `replaces`, it becomes a baseline of its suite, in place of those with these ids. See `save_runs`.
        """
        *about, created_at = experiment
        with self._open() as database, database.transaction() as db:
            known = """SELECT 1 FROM experiments WHERE id = ?
                       UNION SELECT 1 FROM versions WHERE dataset = ? AND version = ?"""
            if not db.execute(known, (experiment.id, experiment.dataset, experiment.version)).fetchone():
                raise UnknownName(f"the dataset {experiment.dataset!r:.80} has been renamed or deleted; get it again")
            db.execute(
                """INSERT INTO experiments VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
                   ON CONFLICT (id) DO UPDATE SET evaluators = json_patch(evaluators, excluded.evaluators)""",
                (*about, verdict, replaces is not None, created_at),
            )
            db.executemany("UPDATE experiments SET is_baseline = 0 WHERE id = ?", [(id,) for id in replaces or ()])
            return _save_runs(db, experiment.id, runs)

    @operation("experiment", catch_up=False)
    def save_runs(self, id: str, runs: Sequence[RunRow]) -> set[str]:
        """Returns the erased traces among theirs, whose runs were left out."""
        with self._open() as database, database.transaction() as db:
            if not db.execute("SELECT 1 FROM experiments WHERE id = ?", (id,)).fetchone():
                raise UnknownName(f"the experiment {id!r:.80} has been deleted with its dataset")
            return _save_runs(db, id, runs)

    @operation("experiment", catch_up=False, in_front=True)
    def require_writable(self) -> None:
        """Fails as storing a run would, for a weak token or a read-only folder, before any case has been paid for."""

    @operation("read", catch_up=False)
    def baselines(self, suite: str) -> list[str]:
        """Their ids, newest first."""
        with self._open() as database:
            ids = database.rows("SELECT id FROM experiments WHERE name = ? AND is_baseline ORDER BY seq DESC", (suite,))
        return [id for (id,) in ids]

    @operation("experiment", catch_up=False)
    def set_baseline(self, suite: str, id: str) -> None:
        """Make this run the suite's only one."""
        with self._open() as database:
            database.rows("UPDATE experiments SET is_baseline = (id = ?) WHERE name = ?", (id, suite))

    def _open(self) -> "closing[Database]":
        return closing(open_database(self.workspace.store.folder))


def _save_runs(db: sqlite3.Connection, experiment_id: str, runs: Sequence[RunRow]) -> set[str]:
    """Results join those that a run has already, so evaluations from two processes do not undo each other."""
    erased = erased_among(db, (trace_id for run in runs for trace_id in (run.trace_id, run.source_trace_id)))
    kept = [run for run in runs if run.trace_id not in erased and run.source_trace_id not in erased]
    db.executemany(
        """INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
               output = excluded.output, error = excluded.error, duration_ms = excluded.duration_ms,
               trace_id = excluded.trace_id, results = json_patch(results, excluded.results)""",
        [(experiment_id, *run[:-2]) for run in kept],
    )
    links = [
        (source, run.trace_id)
        for run in kept
        for source in (run.source_trace_id, *run.other_trace_ids)
        if source and run.trace_id
    ]
    db.executemany("INSERT OR IGNORE INTO task_traces VALUES (?, ?)", links)
    return erased
