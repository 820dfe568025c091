import os
import shutil
import sqlite3
import subprocess
from pathlib import Path

import pyarrow.compute as pc
import pytest
from deltalake import DeltaTable

from spanjudge import SpanjudgeError, Store, UsageError
from spanjudge.collector.checking import check
from spanjudge.privacy.spec import RedactSpec, RetentionSpec, keep_policy
from spanjudge.storage.annotations import Annotation
from tests.otlp import request, span
from tests.search import files_with
from tests.server import COMMAND

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
CONFIG = """
    evaluators: {refund: {use: contains_keyword, keyword: refund}}
    monitors: {m: {evaluators: [refund]}}
"""


@pytest.mark.parametrize(
    "command",
    [
        ["backup", "gs://bucket/copy"],
        ["export", "gs://bucket/spans.parquet"],
        ["serve", "--data", "gs://bucket/data"],
        ["demo", "--once", "--data", "gs://bucket/data"],
        ["sql", "--data", "gs://bucket/data", "FROM spans"],
        ["status", "--data", "gs://bucket/data"],
    ],
)
def test_a_url_never_becomes_a_local_folder(project, command):
    project.send(span())

    assert "gs://" in project.cli(*command, code=2).err
    assert not (project.path / "gs:").exists()


def test_a_store_refuses_a_url_that_it_cannot_open(project):
    with pytest.raises(UsageError, match="ftp://"):
        Store("ftp://host/data")


def read_only(folder, *arguments):
    """Run a command as someone who may not write to the folder. Root must first give up its right to."""
    subprocess.run(["chmod", "-R", "a-w", folder], check=True)
    unprivileged = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []
    try:
        return subprocess.run([*unprivileged, COMMAND, *arguments, "--data", folder], capture_output=True, text=True)
    finally:
        subprocess.run(["chmod", "-R", "u+w", folder], check=True)


def test_a_read_only_backup_can_be_queried_and_refuses_writes(project):
    project.configure(CONFIG)
    project.send(span(output="a refund"), span(output="no"))
    project.cli("backfill", "m")
    project.cli("backup", "copy")

    assert read_only("copy", "sql", "SELECT sum(score) + 40 FROM annotations").stdout.split()[-1].startswith("41")
    assert '"mean": 0.5' in read_only("copy", "report", "m", "--json").stdout.replace('":0', '": 0')
    refused = read_only("copy", "delete", "--where", "true", "--yes")
    assert refused.returncode == 1
    assert "is read-only, so nothing was erased" in refused.stderr
    for command in ("serve --http 127.0.0.1:0 --grpc 127.0.0.1:0", "dataset add all --where true"):
        assert "is read-only, so nothing can be stored" in read_only("copy", *command.split()).stderr


def test_a_read_only_folder_with_no_key_is_backed_up_redacted_with_a_key_of_the_copys_own(project):
    folder = project.store.folder
    keep_policy(folder, RetentionSpec(), RedactSpec(rules=["email"]))
    folder.inbox.put([check(request(span(session_id="ann@example.org")), "spans", "protobuf").entry])
    shutil.copytree(folder.path, "locked")

    ran = read_only("locked", "backup", "copy")

    assert (ran.returncode, ran.stderr, Path("locked/id.key").exists()) == (0, "", False)
    assert files_with(Path("copy"), "ann@example.org") == set()
    assert len(Store("copy").traces("session_id = 'ann@example.org'")) == 1


def test_a_read_only_folder_with_unwritten_spans_gives_no_partial_answer(project):
    shutil.copytree(FORMAT_1 / "data", "old")

    assert "copy it to a place where it can be written" in read_only("old", "sql", "FROM spans").stderr


def test_a_query_with_values_cannot_write_a_file(project):
    project.send(span())
    target = project.store.folder.path / "spans" / "out.csv"

    with pytest.raises(UsageError):
        project.store.sql(f"WITH a AS (COPY (SELECT 1) TO '{target}') SELECT ?", [1])

    assert not target.exists()
    assert project.sql("SELECT ? || ';é;' ORDER BY 1; -- the end", "a") == [("a;é;",)]


def test_a_sqlite_that_is_too_old_is_refused_at_the_start(project, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))

    with pytest.raises(SpanjudgeError, match=r"needs 3\.35"):
        Store("data")


def without_target(folder):
    rows = DeltaTable(Path(folder, "annotations")).to_pyarrow_dataset()
    return rows.to_table(filter=pc.field("target_seq").is_null()).num_rows


def test_other_engines_find_the_nulls_in_a_column_with_bounds(project):
    common = {"name": "tone", "scope": "trace", "annotator": "code", "label": "kind"}
    project.store.annotate([Annotation(**common, trace_id="a", target_seq=1), Annotation(**common, trace_id="b")])

    assert without_target(".spanjudge") == 1


def test_an_older_release_that_still_serves_the_folder_stops_the_upgrade(project):
    shutil.copytree(FORMAT_1 / "data", "old")

    with project.store.folder.lock("../old/server"), pytest.raises(SpanjudgeError, match="an older spanjudge"):
        Store("old")

    assert Path("old/format").read_text() == "1\n"
