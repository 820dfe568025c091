"""The tables of `scheduler.db`."""

from spanjudge.storage import layout
from spanjudge.storage.folder import Folder
from spanjudge.storage.sqlite import Database

# The column `lane` holds a `MonitorEvaluator.coverage_id`. In `probabilities`, `lags.BEFORE` may follow it.
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS cursors (
        queue TEXT PRIMARY KEY, seq INTEGER,
        began_seq INTEGER DEFAULT 0,  -- its filter and version have covered every row since, without a gap
        scored_s REAL DEFAULT 0);  -- when one of its jobs last gave a score
    CREATE TABLE IF NOT EXISTS jobs (
        queue TEXT, key, last_seq INTEGER, last_s REAL, since_s REAL, attempts INTEGER, due_s REAL,
        status TEXT, reason TEXT, queued_s REAL, PRIMARY KEY (queue, key)) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS jobs_in_turn ON jobs (queue, status, due_s, last_seq);
    CREATE TABLE IF NOT EXISTS coverage (
        lane TEXT, low INTEGER, high INTEGER, rate REAL, live INTEGER, since_us INTEGER, until_us INTEGER);
    CREATE INDEX IF NOT EXISTS coverage_by_end ON coverage (lane, high);
    CREATE TABLE IF NOT EXISTS probabilities (
        lane TEXT, target, first_seq INTEGER, last_seq INTEGER, probability REAL, rule TEXT, rate REAL, risk REAL,
        PRIMARY KEY (lane, target)) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS probabilities_by_end ON probabilities (lane, last_seq);
    CREATE INDEX IF NOT EXISTS probabilities_of_rules ON probabilities (lane, rule) WHERE rule IS NOT NULL;
    CREATE TABLE IF NOT EXISTS spend (
        day TEXT, monitor TEXT, judge TEXT, budgeted INTEGER, usd REAL, calls INTEGER,
        PRIMARY KEY (day, monitor, judge, budgeted));
    CREATE TABLE IF NOT EXISTS reservations (
        id INTEGER PRIMARY KEY, day TEXT, monitor TEXT, judge TEXT, allowance TEXT, usd REAL, pid INTEGER, made_s REAL);
    CREATE TABLE IF NOT EXISTS allowances (id TEXT PRIMARY KEY, usd REAL);
    CREATE TABLE IF NOT EXISTS notes (topic TEXT, subject TEXT, value TEXT, PRIMARY KEY (topic, subject));
"""

# Format 1 told a job's state by its times: a running job was due at infinity, and one with no root at `max_wait`.
# Those spans of time were kept in the note `queued_for`, as [coverage_id, unit, quiet_s, max_wait_s].
_FROM_FORMAT_1 = """
    CREATE TABLE IF NOT EXISTS jobs (
        queue TEXT, key, last_seq INTEGER, last_s REAL, since_s REAL, attempts INTEGER, due_s REAL,
        PRIMARY KEY (queue, key)) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS reservations (
        id INTEGER PRIMARY KEY, day TEXT, monitor TEXT, judge TEXT, allowance TEXT, usd REAL, pid INTEGER, made_s REAL);
    CREATE TABLE IF NOT EXISTS allowances (id TEXT PRIMARY KEY, usd REAL);
    CREATE TABLE IF NOT EXISTS notes (topic TEXT, subject TEXT, value TEXT, PRIMARY KEY (topic, subject));
    ALTER TABLE cursors ADD began_seq INTEGER DEFAULT 0;
    ALTER TABLE cursors ADD scored_s REAL DEFAULT 0;
    ALTER TABLE jobs ADD status TEXT;
    ALTER TABLE jobs ADD reason TEXT;
    ALTER TABLE jobs ADD queued_s REAL;
    DROP INDEX IF EXISTS jobs_by_due;
    UPDATE jobs SET due_s = last_s WHERE due_s > 1e300;
    UPDATE jobs SET status = 'queued', reason = iif(attempts, 'retry', 'quiet'), queued_s = due_s;
    UPDATE jobs SET reason = 'root' FROM notes
        WHERE topic = 'queued_for' AND subject = queue AND NOT attempts
        AND due_s > last_s + json_extract(value, '$[2]') AND due_s = since_s + json_extract(value, '$[3]');
    UPDATE jobs SET queued_s = min(due_s, last_s + json_extract(value, '$[2]')) FROM notes
        WHERE topic = 'queued_for' AND subject = queue AND reason <> 'root'
"""


def open_database(folder: Folder) -> Database:
    return Database(folder.path / layout.SCHEDULER, _SCHEMA, upgrade=_FROM_FORMAT_1)
