"""One contract for a folder and a server, and then what only a server has to get right."""

import json
import os
import socket
import subprocess
import sys
from contextlib import closing, suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest

from spanjudge import (
    GoalReachedEvaluator,
    SpanEvaluations,
    SpanjudgeError,
    Store,
    UsageError,
    create_dataset,
    create_evaluator,
    get_dataset,
    get_experiment,
    report,
    run_experiment,
)
from spanjudge.workspace import Workspace
from tests import otlp
from tests.cutting_proxy import cutting_proxy, serving
from tests.experiments.test_agents import Agent
from tests.judge_server import verdict
from tests.project import Project
from tests.server import eventually, is_gone

CONFIG = """
    evaluators:
      refund: {use: contains_keyword, keyword: refund}
      days: {use: contains_keyword, keyword: days}
    monitors:
      refunds: {where: "kind = 'LLM'", evaluators: [refund]}
    attributes: {user_id: tier}
    redact: {rules: [email], before: judge}
    server:
      tokens: {read: READ, feedback: FEEDBACK, experiment: EXPERIMENT}
"""
SUITE = """
    import os
    from spanjudge import Suite, exact_match

    suite = Suite(name="echo", cases=[{"input": "a", "expected": "a"}], metrics=[exact_match()],
                  target=lambda text: os.environ.get("ANSWER", text), gates={"max_drop": 0, "min_pass_rate": 0})
"""
TOKENS = {name: f"{name}-0123456789abcdef" for name in ("SPANJUDGE_TOKEN", "READ", "FEEDBACK", "EXPERIMENT")}
ADMIN = TOKENS["SPANJUDGE_TOKEN"]
ENDLESS = "SELECT max(hash(range)) FROM range(1000000000000)"
ANSWERS = ["A refund takes 5 days.", "No refund.", "Hello."]
SPANS = otlp.request(
    *(otlp.span(trace_id=n, span_id=n, input=f"Question {n}", output=text) for n, text in enumerate(ANSWERS, 1))
)


def imported(path):
    (home := Project(path)).configure(CONFIG)
    (path / "spans.pb").write_bytes(SPANS)
    return home


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = imported(tmp_path_factory.mktemp("server"))
    try:
        server = home.serve(env=TOKENS | {"SPANJUDGE_WORKER_MEMORY_MIB": "700"})
        Store(server.url, token=ADMIN).workspace.lifecycle.import_files([home.path / "spans.pb"])
        yield server
        assert "Traceback" not in server.log, server.log
    finally:
        home.close()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    home = imported(tmp_path_factory.mktemp("folder"))
    Workspace(home.store, home.path / "spanjudge.yaml").lifecycle.import_files([home.path / "spans.pb"])
    return home.path


@pytest.fixture(params=["folder", "server"])
def place(request, project, monkeypatch):
    """A user in an empty directory, whose environment alone says where the data is."""
    if request.param == "folder":
        monkeypatch.setenv("SPANJUDGE_DATA", str(request.getfixturevalue("folder") / ".spanjudge"))
        monkeypatch.setenv("SPANJUDGE_CONFIG", str(request.getfixturevalue("folder") / "spanjudge.yaml"))
    else:
        monkeypatch.setenv("SPANJUDGE_URL", request.getfixturevalue("server").url)
        monkeypatch.setenv("SPANJUDGE_TOKEN", ADMIN)
    yield SimpleNamespace(store=Store(), cli=project.cli, write=project.write)
    assert not (project.path / ".spanjudge").exists()


def thumbs(name, score, span=1):
    return SpanEvaluations(name, pd.DataFrame({"span_id": [f"{span:016x}"], "score": [score]}))


def test_a_server_gives_the_frames_and_records_that_a_folder_gives(folder, server):
    here, there, where = Store(folder / ".spanjudge"), Store(server.url, token=TOKENS["READ"]), "project = 'tests'"
    columns = ["span_id", "start_time", "output", "attributes", "prompt_tokens"]

    for read in (lambda store: store.spans(where).dataframe[columns], lambda store: store.traces(where)):
        pd.testing.assert_frame_equal(read(here), read(there))
    for scope in ("span", "document", "trace", "session"):
        assert here.records(scope, where) == there.records(scope, where)


def test_sql_takes_values_and_gives_any_number_of_rows(place):
    moment = datetime(2040, 1, 31, tzinfo=UTC)

    assert place.store.rows("SELECT $at AS t, $raw AS raw", {"at": moment, "raw": b"\xff"}) == [
        {"t": moment, "raw": b"\xff"}
    ]
    assert place.store.sql("FROM range(?)", [np.int64(30_000)])["range"].tolist() == list(range(30_000))
    assert list(place.store.sql("SELECT name FROM spans WHERE false").columns) == ["name"]
    for bad in ("SELECT nothing FROM spans", "SELECT if(range < 2e6, 1, error('late')) FROM range(3000000)"):
        with pytest.raises(SpanjudgeError, match=r"nothing|late"):
            place.store.sql(bad)


def test_a_number_that_no_database_takes_is_refused(place):
    with pytest.raises(UsageError, match="the number 9999999999999999999 is too large"):
        place.store.workspace.datasets.examples("any", 10**19 - 1)


def test_records_are_evaluated_and_their_outcomes_logged(place):
    @create_evaluator(name="long")
    def long(output):
        return 1 / (len(output) - len("Hello.")) < 0.1

    records = place.store.records("trace", "project = 'tests'")
    place.store.log_outcomes(long, records, long.evaluate_many(records))

    found = place.store.rows("SELECT scope, status, score FROM results WHERE name = 'long' ORDER BY trace_id")
    assert [tuple(row.values()) for row in found] == [("trace", "ok", 1), ("trace", "ok", 0), ("trace", "error", None)]


def test_a_deleted_annotation_does_not_bring_back_the_one_that_it_replaced(place):
    for score, who in ((0, "ann"), (1, "ann"), (1, "bo")):
        place.store.log_evaluations(thumbs("liked", score), annotator="human", identifier=who)

    with pytest.raises(UsageError, match="annotator"):
        place.store.delete_annotations("liked", span_id=f"{1:016x}", annotator="person")
    assert place.store.delete_annotations("liked", span_id=f"{1:016x}", identifier="ann") == 1
    assert place.store.rows("SELECT identifier FROM annotations WHERE name = 'liked'") == [{"identifier": "bo"}]


def test_a_monitor_is_previewed_backfilled_reported_and_compared(place):
    assert len(place.cli("preview", "refunds", "--run", "--json").json) == 3
    assert place.cli("backfill", "refunds", "--dry-run", "--json").json[0]["to_evaluate"] == 3
    assert place.cli("backfill", "refunds", "--json").json[0]["scored"] == 3

    assert place.cli("status", "--json").json[0]["scored"] == 3
    assert place.cli("why", f"{1:032x}", "--json").json[0]["stage"] == "scored"
    assert report("refunds")["mean"].tolist() == [pytest.approx(2 / 3)]
    assert place.cli("diff", "refunds", "--candidate", "days", "--json").json["flips"][0]["count"] == 1
    assert "did you mean" in place.cli("report", "refunsd", code=2).err


def test_spans_are_imported_exported_and_erased(place):
    Path("more.pb").write_bytes(otlp.request(otlp.span(kind="TOOL", output="Secret."), project="gone"))
    place.cli("import", "more.pb")
    place.cli("export", "gone.jsonl", "--where", "project = 'gone'")

    assert json.loads(Path("gone.jsonl").read_text())["output"] == "Secret."
    assert place.cli("delete", "--where", "project = 'gone'", "--yes", "--json").json["traces"] == 1
    assert place.cli("sql", "FROM spans WHERE project = 'gone'", "--json").json == []


def test_an_experiment_is_kept_with_its_dataset_and_traces(place):
    place.cli("dataset", "add", "asked", "--where", "project = 'tests'")
    ran = run_experiment(get_dataset("asked"), lambda input: input.upper(), [lambda output: "1" in output])

    assert get_experiment(ran.id).rows() == ran.rows()
    assert len(place.store.traces(f"attributes['spanjudge.experiment_id'] = '{ran.id}'")) == 3
    assert "asked" in place.cli("dataset", "show", "askd", code=2).err


def test_a_suite_is_held_to_the_stored_baseline(place, monkeypatch):
    place.write("echo_suite.py", SUITE)
    monkeypatch.delitem(sys.modules, "echo_suite", raising=False)
    place.cli("test", "echo_suite.py", code=3)  # which becomes the baseline
    place.cli("test", "echo_suite.py")
    monkeypatch.setenv("ANSWER", "wrong")

    place.cli("test", "echo_suite.py", code=1)


def test_a_pull_request_is_held_to_the_servers_baseline_and_does_not_move_it(server, project, monkeypatch):
    def run(answer, *options, code=0):
        monkeypatch.setenv("ANSWER", answer)
        return project.cli("test", "shared_suite.py", "--url", server.url, *options, code=code)

    project.write("shared_suite.py", SUITE.replace('"echo"', '"shared"'))
    monkeypatch.setenv("SPANJUDGE_TOKEN", TOKENS["EXPERIMENT"])
    run("wrong", code=3)
    run("a", "--keep-baseline")
    monkeypatch.setenv("GITHUB_BASE_REF", "main")

    assert "baseline is left as it is" in run("a").out
    run("wrong")
    run("a", "--update-baseline")
    run("wrong", code=1)
    monkeypatch.setenv("SPANJUDGE_TOKEN", TOKENS["READ"])
    assert run("a", code=1).out == ""  # refused before any case is paid for


def test_an_experiments_judge_gets_redacted_steps_and_is_not_paid_twice(place, judge):
    judge.respond, agent = lambda asked: verdict("reached"), Agent()
    reached = GoalReachedEvaluator(judge.judge())

    def gold(user_id):
        return user_id == "gold"

    def run():
        ran = run_experiment(["good"], agent, [reached, gold], tracer_provider=agent.provider)
        (only,) = ran.runs.values()
        assert only.results[reached.name].status == "ok"
        assert only.results["gold"].score == 1  # by the config's own attributes
        return only.trace_id

    run()
    trace_id = run()
    (asked,) = judge.requests
    assert "call track" in asked.prompt
    assert "ann@example.com" not in asked.prompt

    place.store.workspace.lifecycle.erase([trace_id], [], [])
    run()
    assert len(judge.requests) == 2


@pytest.mark.parametrize("name", ["cut", "restarted"])
def test_a_network_cut_loses_nothing_and_doubles_nothing(server, name):
    with cutting_proxy(server.http_port, forgets=name == "restarted") as (url, cut):
        store = Store(url, token=TOKENS["EXPERIMENT"])
        store.log_evaluations(thumbs(name, 1))
        dataset = create_dataset(name, ["a", "b"], store=store)
        ran = run_experiment(dataset, lambda input: input, print_summary=False)

        assert len(get_experiment(ran.id, store=store).runs) == 2
        assert len(store.traces(f"attributes['spanjudge.experiment_id'] = '{ran.id}'")) == 2
        assert len(store.sql("FROM range(50000)")) == 50_000
    assert {"add", "save", "save_runs", "store_requests", "sql"} <= {path.rpartition("/")[2] for path in cut}
    assert dataset.version == 1
    view = "annotations" if name == "restarted" else "annotation_rows"  # there, the repeat replaces the first
    assert len(Store(server._folder / ".spanjudge").rows(f"FROM {view} WHERE name = ?", [name])) == 1


def test_a_clients_sql_reads_the_views_alone(server):
    store, files = Store(server.url, token=TOKENS["READ"]), server._folder / ".spanjudge" / "spans" / "*.parquet"
    for query in (
        f"FROM '{files}'",
        f"FROM read_text('{files}')",
        f"SUMMARIZE '{files}'",
        "FROM annotation_rows",
        "FROM query('FROM span_rows')",
        "WITH span_rows AS (FROM span_rows) FROM span_rows",
        "FROM (WITH span_rows AS (SELECT 1) FROM span_rows), span_rows",
        "SELECT current_setting('allowed_directories')",
        f"COPY spans TO '{files.parent}/copy.csv'",
    ):
        with pytest.raises(UsageError, match=r"views|server's SQL"):
            store.sql(query)

    counting = "WITH RECURSIVE n AS (SELECT 1 AS i UNION ALL SELECT i + 1 FROM n WHERE i < 3) FROM n"
    assert len(store.sql(counting)) == 3
    assert "span_id" in store.sql("DESCRIBE spans")["column_name"].tolist()


def test_an_endless_query_holds_up_no_span_or_page_and_ends_with_its_client(server):
    def is_busy(child):
        with suppress(psutil.Error):
            return child in before and child.cpu_times().user > before[child] + 0.2

    headers = {"Authorization": f"Bearer {ADMIN}"}
    Store(server.url, token=ADMIN).rows("SELECT 1")
    before = {child: child.cpu_times().user for child in server.children() if "worker" in child.cmdline()}
    with closing(server.connect()) as waiting:
        waiting.request("POST", "/v1/workspace/queries/sql", json.dumps({"query": ENDLESS}), headers)
        worker = eventually(lambda: next(filter(is_busy, server.children()), None))

        sent = otlp.request(otlp.span(kind="TOOL"), project="meanwhile")
        assert (
            server.request("POST", "/v1/traces", sent, headers | {"Content-Type": "application/x-protobuf"})[0] == 200
        )
        assert server.request("GET", "/v1/traces", None, headers)[0] == 200
        assert not is_gone(worker)
    eventually(lambda: is_gone(worker), timeout_s=30)


def test_a_query_that_needs_too_much_memory_is_stopped_and_the_next_one_runs(server):
    store = Store(server.url, token=TOKENS["READ"])

    with pytest.raises(SpanjudgeError, match=r"needs more memory|used more than 700 MiB"):
        store.sql("SELECT length(string_agg(repeat('x', 1000000) || range)) FROM range(2000)")
    assert store.rows("SELECT 1 AS one") == [{"one": 1}]


def test_a_feedback_token_writes_annotations_and_reads_nothing(server):
    def call(token, method, path, body=None):
        headers = {"Authorization": f"Bearer {TOKENS[token]}", "Content-Type": "application/json"}
        status, reply = server.request(method, path, body and json.dumps(body), headers)
        return status, json.loads(reply)

    _, written = call("FEEDBACK", "POST", "/v1/annotations", {"data": [{"name": "up", "session_id": "s", "score": 1}]})
    one = f"/v1/annotations/{written['data'][0]['id']}"
    document = call("READ", "GET", "/v1/openapi.json")[1]

    others = [(method.upper(), path) for path, methods in document["paths"].items() for method in methods]
    allowed = {path for method, path in others if call("FEEDBACK", method, path)[0] != 403}
    assert allowed == {
        "/v1/annotations",
        *(f"/v1/{scope}_annotations" for scope in ("span", "document", "trace", "session")),
        *(f"/v1/{scope}_notes" for scope in ("span", "trace", "session")),
        *(f"/v1/workspace/annotations/{name}" for name in ("add", "add_imported")),
    }
    assert [call("FEEDBACK", method, "/v1/annotations")[0] for method in ("GET", "DELETE")] == [403, 403]
    assert [call(token, "DELETE", one)[0] for token in ("READ", "EXPERIMENT", "EXPERIMENT")] == [403, 200, 404]
    assert document["components"]["schemas"]["SpanRow"]["properties"]["prompt_tokens"]["type"] == ["integer", "null"]


def test_a_wrong_token_address_or_version_is_one_line_with_the_cause(server, project, monkeypatch):
    class Older(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"ok\n")

    def error(url, *command, code=1):
        (line,) = project.cli(*(command or ["status"]), "--url", url, code=code).err.splitlines()
        return line

    assert "needs a token" in error(server.url)
    monkeypatch.setenv("SPANJUDGE_TOKEN", "wrong")
    assert "does not accept the token" in error(server.url)
    assert "must start with http" in error("traces.example.com", code=2)
    with serving(Older) as url, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "upgrade the server" in error(url)
        assert "cannot reach" in error(f"http://127.0.0.1:{closed.getsockname()[1]}")
    with serving(type("Other", (BaseHTTPRequestHandler,), {})) as url:
        assert "not a spanjudge server" in error(url)
    monkeypatch.setenv("SPANJUDGE_TOKEN", TOKENS["READ"])
    assert "not a spanjudge server" in error(f"{server.url}/traces/x")
    assert "needs the admin token" in error(server.url, "delete", "--where", "true", "--yes")
    assert "server's own disk" in error(server.url, "backup", "copy", code=2)
    assert list(project.path.iterdir()) == []
    assert "runs its own config" in project.cli("init", "--url", server.url).out


AS_ON_WINDOWS = """
    import asyncio, os, signal, socket, subprocess, sys  # the standard library chooses its own way, and does so first

    sys.modules.update(dict.fromkeys(["fcntl", "resource", "uvloop", "termios"]))
    for module, names in {
        os: "fork register_at_fork nice sysconf getuid geteuid killpg setsid sched_getaffinity O_ASYNC",
        signal: "SIGKILL SIGALRM SIGIO SIGHUP SIGPIPE setitimer alarm pthread_sigmask",
    }.items():
        for name in names.split():
            vars(module).pop(name, None)

    import spanjudge
    from spanjudge.cli.app import main
    from spanjudge.workspace.operations import all_operations

    def cli(*words):
        try:
            main(list(words))
        except SystemExit as stop:
            return stop.code or 0

    all_operations()
    store = spanjudge.Store()
    records = store.records(scope="trace", where="project = 'tests'")
    short = spanjudge.create_evaluator(name="short")(lambda output: len(output) < 7)
    assert sum(each.result.score for each in short.evaluate_many(records)) == 1
    assert len(store.spans(where="project = 'tests'").get_spans_dataframe()) == 3
    spanjudge.run_experiment(["a"], lambda input: input, [lambda output: True])
    for command in ("status", "report refunds", "export out.parquet", "import spans.pb", "test own"):
        assert cli(*command.split()) == 0, command
    assert cli("benchmark", "refund", "labels.jsonl", "--min-accuracy", "0") == 0
    assert cli("serve") == cli("import", "spans.pb", "--data", "local") == 2
    assert cli("test", "timed") == 3
"""


def test_a_client_needs_nothing_that_windows_lacks_and_the_rest_says_so(server, project):
    project.write("client.py", AS_ON_WINDOWS)
    project.write("checks.py", "def ok(output): return True\ndef echo(text): return text")
    (project.path / "spans.pb").write_bytes(SPANS)
    project.configure("""
        evaluators:
          refund: {use: contains_keyword, keyword: refund}
          ok: {python: "checks:ok"}
          timed: {python: "checks:ok", timeout: 5}
        suites:
          own: {cases: labels.jsonl, target: "checks:echo", evaluators: [ok, refund]}
          timed: {cases: labels.jsonl, target: "checks:echo", evaluators: [timed]}
    """)
    project.write("labels.jsonl", '{"input": "refund", "output": "refund", "expected_label": true}')
    env = os.environ | {"SPANJUDGE_URL": server.url, "SPANJUDGE_TOKEN": ADMIN}
    ran = subprocess.run([sys.executable, "client.py"], env=env, capture_output=True, text=True)

    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert (ran.stdout + ran.stderr).count("needs Linux or macOS") == 3
    assert not (project.path / "local").exists()
