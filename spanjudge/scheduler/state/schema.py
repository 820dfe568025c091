"""The tables of `scheduler.db`."""

from spanjudge.storage import layout
from spanjudge.storage.folder import Folder
from spanjudge.storage.sqlite import Database

_SCHEMA = """
    CREATE TABLE IF NOT EXISTS cursors (queue TEXT PRIMARY KEY, seq INTEGER);
    CREATE TABLE IF NOT EXISTS jobs (
        queue TEXT, key, last_seq INTEGER, last_s REAL, since_s REAL, attempts INTEGER, due_s REAL,
        PRIMARY KEY (queue, key)) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS jobs_by_due ON jobs (queue, due_s);
    CREATE TABLE IF NOT EXISTS coverage (
        lane TEXT, low INTEGER, high INTEGER, rate REAL, live INTEGER, since_us INTEGER, until_us INTEGER);
    CREATE INDEX IF NOT EXISTS coverage_by_end ON coverage (lane, high);
    CREATE TABLE IF NOT EXISTS spend (
        day TEXT, monitor TEXT, judge TEXT, budgeted INTEGER, usd REAL, calls INTEGER,
        PRIMARY KEY (day, monitor, judge, budgeted));
    CREATE TABLE IF NOT EXISTS notes (topic TEXT, subject TEXT, value TEXT, PRIMARY KEY (topic, subject));
"""


def open_database(folder: Folder) -> Database:
    return Database(folder.path / layout.SCHEDULER, _SCHEMA)
