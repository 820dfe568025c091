import gc
import secrets
import tempfile
from pathlib import Path

import pytest

import spanjudge
from spanjudge import Store
from spanjudge.errors import SpanjudgeError
from tests.otlp import log_record, span

pytestmark = pytest.mark.slow

CONFIG = """
    evaluators: {e: {use: contains_keyword, keyword: good}}
    monitors: {m: {evaluators: [e], sample: 0.5, oversample: [{where: "name = 'rare'", sample: 1}]}}
    redact: {rules: [email]}
"""


@pytest.fixture
def backed_up(project, url):
    project.configure(CONFIG)
    project.store.workspace.apply_policy()
    project.send(
        *(
            span(
                "rare" if n % 10 == 0 else "chat",
                trace_id=n + 1,
                span_id=n + 1,
                input=secrets.token_hex(2_000),
                output="bad" if n % 3 == 0 else "good",
                attributes={"user.id": f"{n % 2}@example.com", "plan": "free" if n % 3 == 0 else "paid"},
            )
            for n in range(300)
        )
    )
    project.send_logs(log_record(body={"content": "Hi"}, trace_id=1, span_id=1))
    project.cli("backfill", "m")
    project.cli("dataset", "add", "d", "--where", "name = 'rare'")
    project.cli("backup", url)
    Path("spanjudge.yaml").unlink()


def test_commands_give_the_same_on_a_backup_as_on_its_folder(project, url, backed_up):
    for command in (
        ("sql", "SELECT count(*), sum(weight * score), max(input) FROM results JOIN spans USING (span_id)"),
        ("report", "m", "--by", "plan", "--since", "1h", "--where", "user_id = '1@example.com'"),
        ("explain", "m"),
        ("why", f"{1:032x}"),
        ("dataset", "show", "d"),
    ):
        assert project.cli(*command, "--json", "--data", url).json == project.cli(*command, "--json").json != []
    there, here = project.cli("status", "--data", url), project.cli("status")
    assert there.out == here.out
    assert f"last backed up to {url} at" in there.out
    assert project.cli("status", "--json", "--data", url).json == project.cli("status", "--json").json
    assert spanjudge.report("m", data=url).equals(spanjudge.report("m"))
    assert Store(url).records("trace", limit=3) == Store().records("trace", limit=3)
    project.cli("export", "a.jsonl", "--data", url)
    project.cli("export", "b.jsonl")
    assert Path("a.jsonl").read_text() == Path("b.jsonl").read_text()


def test_a_query_fetches_only_its_columns_and_leaves_nothing_behind(project, s3, url, backed_up, monkeypatch):
    (scratch := project.path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    size = sum(map(len, s3.objects(url).values()))
    s3.reset()

    store = Store(url)
    assert store.rows("SELECT count(*) AS n FROM spans WHERE name = 'rare'") == [{"n": 30}]
    assert sum(each.received for each in s3.exchanges) < size / 10
    assert {each.method for each in s3.exchanges} == {"GET"}
    assert store.rows("SELECT sum(weight) > 0 AS any FROM results") == [{"any": True}]
    written = {path.name for path in scratch.rglob("*") if path.is_file() and path.stat().st_size}
    assert written == {"format", "history.json", "policy.json"}
    del store
    gc.collect()
    with project.spawn("sql", "SELECT max(input) FROM spans", "--data", url) as process:
        assert process.communicate()[1] == ""
    assert (process.returncode, list(scratch.iterdir())) == (0, [])


def test_writes_to_a_backup_are_refused(project, s3, url, backed_up):
    project.configure(CONFIG)
    Path("rows.csv").write_text("input\nhello\n")
    s3.reset()
    for command in (
        ("delete", "--where", "true", "--yes"),
        ("import", "rows.csv"),
        ("backfill", "m"),
        ("diff", "m"),
        ("topics",),
        ("dataset", "add", "d", "rows.csv"),
        ("dataset", "rename", "d", "e"),
        ("dataset", "delete", "d", "--yes"),
        ("backup", "copy"),
        ("backup", f"{url}-2"),
    ):
        assert f"{url} is a backup, which can only be read" in project.cli(*command, "--data", url, code=1).err, command
    assert "s3://" in project.cli("serve", "--data", url, code=[1, 2]).err
    with pytest.raises(SpanjudgeError, match="can only be read"):
        Store(url).delete_annotations("e", trace_id=f"{1:032x}")
    assert {each.method for each in s3.exchanges} == {"GET"}


def test_a_read_that_loses_its_backup_fails_and_says_why(project, s3, url, backed_up):
    store = Store(url)
    s3.before = lambda _: True
    with pytest.raises(SpanjudgeError, match=f"^{url} cannot be used"):
        store.rows("SELECT max(input) FROM spans")
    s3.reset()
    project.cli("delete", "--where", "name = 'rare'", "--yes")
    project.cli("backup", url)

    with pytest.raises(SpanjudgeError, match="A newer backup has probably replaced"):
        store.rows("SELECT max(input) FROM spans")
    assert Store(url).rows("SELECT count(*) AS n FROM spans") == [{"n": 270}]


def test_backups_and_folders_read_as_one(project, url, backed_up):
    project.cli("backup", "copy")
    Path(".spanjudge").rename("first")
    del project.store
    project.configure(CONFIG.replace("0.5", "1"))
    project.send(*(span(output="bad") for _ in range(50)))
    project.cli("backfill", "m")
    project.cli("backup", f"{url}-2")

    expected = spanjudge.report("m", data=["first", ".spanjudge"])
    assert expected.n[0] == spanjudge.report("m", data="first").n[0] + 50
    for data in ([url, f"{url}-2"], [f"{url}/", "copy", ".spanjudge", url]):
        found = spanjudge.report("m", data=data)
        assert (found.n[0], found["mean"][0]) == (expected.n[0], pytest.approx(expected["mean"][0]))
        assert Store(data).rows("SELECT count(*) AS n FROM spans") == [{"n": 350}]
    assert project.cli("explain", "m", "--json", "--data", url, "--data", f"{url}-2").json["n"] == expected.n[0]


def test_a_shard_whose_backups_have_stopped_is_named(project, url, backed_up, caplog):
    def warned():
        project.store.workspace.lifecycle.back_up_to_bucket(f"{url}-2")
        caplog.clear()
        said = project.cli("report", "m", "--data", url, "--data", f"{url}-2").err + caplog.text
        return [each for each in (url, f"{url}-2") if f"{each} was last backed up at" in said]

    project.skew_s += 3_600
    assert warned() == []
    project.skew_s += 86_400
    assert warned() == [url]
