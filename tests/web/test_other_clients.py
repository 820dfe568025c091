"""What the real Phoenix and Langfuse clients sent, replayed to a server, and `import` through its URL."""

import hashlib
import json
from pathlib import Path

import pytest
import requests

from tests.otlp import span
from tests.project import Project

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"
TOKENS = {
    name: f"{name.lower()}-0123456789abcdef" for name in ("INGEST", "FEEDBACK", "READ", "EXPERIMENT", "SPANJUDGE_TOKEN")
}
TRACE, SPAN = "a1" * 16, "b2" * 8


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = Project(tmp_path_factory.mktemp("clients"))
    home.configure("server: {tokens: {ingest: INGEST, feedback: FEEDBACK, read: READ, experiment: EXPERIMENT}}")
    home.send(span(trace_id=TRACE, span_id=SPAN))
    home.server = home.serve(env=TOKENS)
    yield home
    home.close()


def replay(home, client):
    """The rows that it added."""
    ((before,),) = home.sql("SELECT coalesce(max(seq), 0) FROM annotation_rows")
    for line in (FIXTURES / "clients" / f"{client}.jsonl").read_text().splitlines():
        sent = json.loads(line)
        headers = {"Authorization": sent["authorization"]}
        reply = requests.request(sent["method"], home.server.url + sent["path"], json=sent["body"], headers=headers)
        assert reply.status_code == sent["status"], reply.text
    columns = "name, scope, coalesce(session_id, trace_id), position, score, label, explanation, annotator"
    return home.sql(f"SELECT {columns} FROM current_annotations WHERE seq > ? ORDER BY name", before)


def post(home, path, body, token="INGEST"):
    return requests.post(f"{home.server.url}/api/public/{path}", json=body, auth=("pk", TOKENS.get(token, token)))


def test_phoenix_annotates_every_scope(home):
    assert replay(home, "phoenix-client-3.5.0") == [
        ("brief", "span", TRACE, None, 0.25, None, None, "code"),
        ("correct", "span", TRACE, None, 1, "yes", "It is.", "llm"),
        ("happy", "session", "007", None, None, "no", None, "human"),
        ("note", "span", TRACE, None, None, None, "Check the policy.", "human"),
        ("relevant", "document", TRACE, 0, 0, None, None, "code"),
        ("solved", "trace", TRACE, None, 0.5, None, None, "code"),
    ]


SCORES = {
    "correct": ("span", TRACE, None, 1, "true", None),
    "direct": ("trace", TRACE, None, 2, None, None),
    "happy": ("session", "007", None, None, "no", None),
    "quality": ("trace", TRACE, None, 0.75, None, "Better."),  # sent twice under one id
    "summary": ("trace", TRACE, None, None, None, "Asked about returns."),
    "tone": ("trace", hashlib.sha256(b"order-7").hexdigest()[:32], None, None, "polite", None),
}


@pytest.mark.parametrize(
    ("version", "names"),
    [
        ("5.4.0", "correct happy quality summary tone"),
        ("3.15.0", "correct direct happy quality tone"),
        ("2.60.10", "correct quality tone"),
    ],
)
def test_langfuse_scores_every_scope_with_every_type(home, version, names):
    assert replay(home, f"langfuse-{version}") == [(name, *SCORES[name], "code") for name in names.split()]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"traceId": None, "datasetRunId": "run"}, "a dataset run's cannot be stored"),
        ({"dataType": "NUMERIC", "value": "NaN"}, "not a finite number"),
        ({"dataType": "BOOLEAN", "value": 2}, "neither 1 nor 0"),
        ({"dataType": "RANK"}, "dataType is not"),
        ({"value": None}, "has no value"),
        ({"name": ""}, "name"),
        ({"comment": ["a"]}, "explanation"),
        ({"traceId": 7}, "is not text"),
    ],
)
def test_a_score_that_cannot_be_stored_is_refused_and_its_neighbour_is_not(home, fault, reason):
    good = {"name": "neighbour", "value": 1, "traceId": TRACE}
    one, several = post(home, "scores", good | fault), post(home, "scores", [good, good | fault])

    assert (one.status_code, several.status_code, several.json()["accepted"]) == (400, 207, 1)
    assert reason in one.json()["detail"]
    assert reason in several.json()["errors"][0]["message"]


def test_events_that_are_no_scores_are_refused(home):
    reply = post(home, "ingestion", {"batch": [{"id": "e", "type": "trace-create", "body": {}}]}).json()

    assert reply["successes"] == []
    assert "send traces as OTLP" in reply["errors"][0]["message"]


def test_a_langfuse_key_is_a_token_that_writes_and_never_speaks_for_a_person(home):
    score = {"name": "proposed", "value": 1, "traceId": TRACE, "source": "ANNOTATION", "authorUserId": "reviewer-1"}
    statuses = [post(home, "scores", score, token).status_code for token in ("INGEST", "FEEDBACK", "READ", "wrong")]

    assert statuses == [200, 200, 403, 401]
    assert home.sql("SELECT DISTINCT annotator FROM annotations WHERE name = 'proposed'") == [("code",)]


def test_importing_results_through_a_url_needs_the_right_to_write_them(home, project, monkeypatch):
    def imports(token, file, code):
        monkeypatch.setenv("SPANJUDGE_TOKEN", TOKENS[token])
        return project.cli("import", file, "--url", home.server.url, code=code).err

    scores = FIXTURES / "exports" / "langfuse" / "api-trace.json"
    assert "feedback" in imports("INGEST", scores, [1, 2])
    imports("EXPERIMENT", scores, 0)
    assert home.sql("SELECT label FROM results WHERE name = 'tone' AND annotator = 'human'") == [("polite",)]

    project.configure("{evaluators: {e: {use: contains_keyword, keyword: a}}, monitors: {m: {evaluators: [e]}}}")
    project.send(span(output="a"))
    project.cli("backfill", "m")
    project.cli("export", "all.parquet")
    assert "admin" in imports("EXPERIMENT", "all.parquet", [1, 2])
    imports("SPANJUDGE_TOKEN", "all.parquet", 0)
    project.cli("export", "back.jsonl", "--url", home.server.url, "--where", "output = 'a'")
    (result,) = json.loads(Path("back.jsonl").read_bytes())["annotations"]
    assert (result["monitor"], result["score"]) == ("m", 1)
