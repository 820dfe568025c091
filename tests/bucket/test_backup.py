import io
import os
import secrets
import sqlite3
import threading
import time
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from spanjudge import Store
from spanjudge.collector.checking import check
from spanjudge.errors import Conflict
from spanjudge.privacy.stores import stores
from spanjudge.scheduler.spending.forget import open_cache
from spanjudge.storage.inbox import Entry
from tests.judge_server import verdict
from tests.otlp import log_record, request, span

pytestmark = pytest.mark.slow

MANIFEST = "spanjudge-backup.json"


def names(data):
    return [row["name"] for row in Store(data).rows("SELECT name FROM spans ORDER BY 1")]


def restored(project, url):
    project.cli("restore", url, target := secrets.token_hex(4))
    return target


def readable(s3, url):
    """All that the bucket holds, decompressed."""

    def plain(key, body):
        if key.endswith(".parquet"):
            return str(pq.read_table(io.BytesIO(body)).to_pylist()).encode() + body
        return pa.input_stream(pa.py_buffer(body), compression="zstd").read() if key.endswith(".zst") else body

    return b"".join(plain(*item) for item in s3.objects(url).items())


def judged(project, judge, more=""):
    judge.respond = lambda asked: verdict("factual", "of-ann" if "of-ann" in asked.prompt else "other")
    project.configure(f"""
        judges: {{default: {{model: m, base_url: "{judge.url}"}}}}
        evaluators: {{e: {{use: hallucination}}}}
        monitors: {{m: {{evaluators: [e], where: "kind = 'LLM'"}}}}
        {more}
    """)
    project.monitor()
    for user in ("ann", "bob"):
        attributes = {"user.id": f"{user}@example.com"}
        project.send(span(user, input=f"of-{user}", output="a", documents=["d"], attributes=attributes))
    project.monitor(after_s=600)
    Path("rows.csv").write_text("input\nhello\n")
    project.cli("dataset", "add", "d", "rows.csv")


def test_a_restore_brings_back_every_store_and_monitors_go_on(project, judge, url):
    judged(project, judge, "redact: {rules: [email]}")
    project.cli("backfill", "m")
    project.send(span("later", input="q", output="a", documents=["d"], attributes={"user.id": "cy@example.com"}))
    project.send_logs(log_record(body={"content": "Hi"}, trace_id=1, span_id=1))
    project.store.write([Entry("spans", "protobuf", b"\xff", 1)])
    (letter,) = Path(".spanjudge/dead-letters").iterdir()
    os.utime(letter, (0, 1_000))
    project.store.folder.inbox.put([check(request(span("waiting", kind="TOOL")), "spans", "protobuf").entry])
    project.cli("backup", url)
    Path(".spanjudge").rename("lost")

    project.cli("restore", url, ".spanjudge")

    for sql in ("FROM spans ORDER BY seq", "FROM results ORDER BY span_id"):
        assert Store(".spanjudge").rows(sql) == Store("lost").rows(sql) != []
    databases = {store.database for store in stores(Store("lost").folder)} - {None, "inbox.db"}
    assert {"scheduler.db", "replies.db", "experiments.db"} <= databases
    for name in databases:
        with closing(sqlite3.connect(f"lost/{name}")) as was, closing(sqlite3.connect(f".spanjudge/{name}")) as now:
            assert sorted(now.iterdump()) == sorted(was.iterdump())
            assert now.execute("PRAGMA user_version").fetchall() == was.execute("PRAGMA user_version").fetchall()
    assert Store().traces("user_id = 'cy@example.com'").shape[0] == 1
    assert letter.stat().st_mtime == 1_000
    assert Path(".spanjudge/id.key").stat().st_mode & 0o077 == 0
    del project.store
    project.send(span("new", input="other", output="a", documents=["d"]))
    project.monitor(after_s=600)
    assert (project.ledger()["scored"], judge.calls) == (4, 4)
    project.cli("backup", url)
    assert "new" in names(url)
    assert "another data folder" in project.cli("backup", url, "--data", "lost", code=1).err


def test_a_second_backup_sends_only_what_is_new(project, s3, url):
    def grow(count):
        project.send(*(span(input=secrets.token_hex(300)) for _ in range(count)))
        with closing(open_cache(project.store.folder)) as cache, cache.transaction() as db:
            for key in (secrets.token_hex(32) for _ in range(15 * count)):
                db.execute("INSERT INTO replies VALUES (?, ?, 1)", (key, secrets.token_hex(200)))
                db.execute("INSERT INTO concerns VALUES (?, ?)", (key, secrets.token_hex(16)))

    grow(2_000)
    first = project.cli("backup", url, "--json").json
    grow(20)
    s3.reset()
    second = project.cli("backup", url, "--json").json

    assert second["sent_bytes"] == sum(each.sent for each in s3.exchanges if each.method == "PUT")
    assert second["sent_bytes"] < 0.2 * first["sent_bytes"]  # the last chunks of so small a folder are much of it
    assert second["total_bytes"] == sum(map(len, s3.objects(url).values()))


def test_nothing_erased_redacted_or_expired_stays_and_a_users_objects_do(project, judge, s3, url):
    own = {"notes.txt": b"1", "spans/part-1.parquet.bak": b"2", "spanjudge-objects/mine.txt": b"3"}
    for key, body in own.items():
        s3.client(url).put(key, body)
    Store("other").write([check(request(span("nested")), "spans", "protobuf").entry])
    project.cli("backup", f"{url}/shard", "--data", "other")
    judged(project, judge, "redact: {rules: [email]}")
    project.cli("backfill", "m")
    project.store.folder.inbox.put([check(request(span(input="raw@example.com")), "spans", "protobuf").entry])
    project.cli("backup", url)
    assert b"of-ann" in readable(s3, url)
    assert b"raw@example.com" not in readable(s3, url)

    assert f"until its next backup: {url}" in project.cli("delete", "--where", "name = 'ann'", "--yes").err
    project.cli("backup", url)
    assert b"of-ann" not in readable(s3, url)
    assert b"of-bob" in readable(s3, url)

    project.configure("retention: {spans: 1h, annotations: 1h}")
    project.store.workspace.apply_policy()
    project.skew_s += 86_400
    project.store.writer.write_if_free(through=0, expire=True)
    project.cli("backup", url)
    assert b"of-bob" not in readable(s3, url)
    assert own.items() <= s3.objects(url).items()
    assert names(f"{url}/shard") == ["nested"]


def test_a_backup_that_loses_its_server_at_any_request_leaves_a_whole_one(project, s3, url, monkeypatch):
    monkeypatch.setattr("spanjudge.storage.bucket.client.RETRIES", 0)
    project.send(span("old"), span("erased"))
    project.cli("backup", url)
    project.cli("delete", "--where", "name = 'erased'", "--yes")
    project.send(span("new"))
    before, seen = set(s3.objects(url)), []

    for answered in range(20):
        s3.reset()
        s3.before = lambda _: len(s3.exchanges) > answered  # noqa: B023
        ran = project.cli("backup", url, code=[0, 1])
        s3.reset()
        seen.append(names(restored(project, url)))
        if not ran.code:
            break
        assert f"{url} cannot be used" in ran.err
        if seen[-1] == seen[0]:  # so that the next try has as far to go
            s3.client(url).delete(list(set(s3.objects(url)) - before))

    assert {tuple(each) for each in seen} == {("erased", "old"), ("new", "old")}
    assert (ran.code, seen) == (0, sorted(seen))
    assert b"erased" not in readable(s3, url).replace(b"TABLE erased", b"")


def test_a_killed_backup_leaves_the_previous_one_and_the_next_goes_on_from_it(project, s3, url):
    project.send(span("old"))
    project.cli("backup", url)
    project.send(span("new"))
    project.send(span("erased"))
    s3.before = lambda each: each.method == "PUT" and each.path.endswith(MANIFEST) and not process.kill()
    with project.spawn("backup", url) as process:
        assert process.wait() == -9
    s3.reset()
    assert names(restored(project, url)) == ["old"]
    assert Path(".spanjudge/backup-under-way").exists()
    project.cli("delete", "--where", "name = 'erased'", "--yes")
    assert not Path(".spanjudge/backup-under-way").exists()

    s3.reset()
    project.cli("backup", url)

    assert not [each for each in s3.exchanges if each.method == "PUT" and each.path.endswith(".parquet")]
    assert names(url) == ["new", "old"]
    assert b"'erased'" not in readable(s3, url)


def test_an_erasure_names_a_prefix_whose_first_backup_was_cut_short(project, s3, url):
    project.send(span("erased"))
    s3.before = lambda each: each.method == "PUT" and each.path.endswith(".zst") and not process.kill()
    with project.spawn("backup", url) as process:
        assert process.wait() == -9
    s3.reset()
    assert b"'erased'" in readable(s3, url)

    assert f"until its next backup: {url}" in project.cli("delete", "--where", "name = 'erased'", "--yes").err
    project.cli("backup", url)
    assert b"'erased'" not in readable(s3, url)


def test_a_lost_answer_to_the_last_write_is_no_conflict(project, s3, url):
    project.send(span("a"))
    lost = []
    s3.after = lambda each: each.method == "PUT" and each.path.endswith(MANIFEST) and not lost and not lost.append(1)
    project.cli("backup", url, code=[0, 1])
    project.cli("backup", url)
    assert (lost, names(url)) == ([1], ["a"])


@pytest.mark.parametrize("is_first", [True, False])
def test_of_two_backups_at_once_one_stands_whole(project, s3, url, is_first):
    project.send(span("a"))
    if not is_first:
        project.cli("backup", url)
    rival = Store("rival" if is_first else restored(project, url))
    rival.write([check(request(span("b")), "spans", "protobuf").entry])
    project.send(span("c"))
    once = threading.Lock()

    def overtake(each):
        if each.method == "PUT" and each.path.endswith(MANIFEST) and once.acquire(blocking=False):
            rival.workspace.lifecycle.back_up_to_bucket(url)

    s3.before = overtake
    with pytest.raises(Conflict, match="another backup was written"):
        project.store.workspace.lifecycle.back_up_to_bucket(url)

    assert names(restored(project, url)) == (["b"] if is_first else ["a", "b"])
    objects = s3.objects(url)
    assert "holds the backup of another data folder" in project.cli("backup", url, code=1).err
    assert s3.objects(url) == objects


def test_a_restore_follows_a_backup_that_replaces_its_own(project, s3, url):
    project.send(span("a"), span("b"))
    project.cli("backup", url)
    project.cli("delete", "--where", "name = 'a'", "--yes")
    once = threading.Lock()

    def replace(each):
        if each.path.endswith(".parquet") and once.acquire(blocking=False):
            project.store.workspace.lifecycle.back_up_to_bucket(url)

    s3.before = replace
    assert names(restored(project, url)) == ["b"]


def test_damage_on_either_side_is_named_and_never_spreads(project, s3, url):
    project.send(span("a"))
    project.cli("backup", url)
    (file,) = Path(".spanjudge/spans").glob("*.parquet")
    key, good = f"spanjudge-objects/{file.name}", file.read_bytes()
    file.write_bytes(b"rot")
    assert names(".spanjudge") == []
    assert f"copy {url}/{key}" in project.cli("backup", url, code=1).err
    time.sleep(0.02)  # a file's times are coarse
    file.write_bytes(s3.objects(url)[key])

    s3.client(url).put(key, good[:-1] + b"?")
    assert f"{key} is damaged" in project.cli("restore", url, "one", code=1).err
    assert "cut short" in project.cli("sql", "FROM spans", "--data", "one", code=1).err
    assert "restore that was cut short" in project.cli("restore", url, "one", code=2).err
    s3.client(url).delete(key)
    assert "not whole" in project.cli("restore", url, "two", code=1).err
    project.cli("backup", url)
    assert names(restored(project, url)) == ["a"]


def test_wrong_addresses_and_keys_are_named(project, s3, url, monkeypatch):
    project.send(span("a"))
    assert f"no backup at {url}" in project.cli("restore", url, "new", code=2).err
    assert "NoSuchBucket" in project.cli("backup", "s3://absent/p", code=1).err
    project.cli("backup", f"{url}/")
    assert "not an empty folder" in project.cli("restore", url, ".spanjudge", code=2).err
    s3.client(url).put(MANIFEST, s3.objects(url)[MANIFEST].replace(b'"inbox.db"', b'"../inbox.db"'))
    assert "is damaged, or is not spanjudge's" in project.cli("restore", url, "new", code=1).err
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    said = project.cli("backup", url, code=1).err
    assert "SignatureDoesNotMatch" in said
    assert "not-the-secret" not in said
    assert os.listdir() == [".spanjudge"]  # noqa: PTH208
