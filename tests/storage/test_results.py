"""The result that counts is the same one in SQL, filters, frames and exports."""

import json
import shutil

import pytest

from spanjudge import Store, UsageError, get_dataset
from spanjudge.storage.annotations import Annotation
from tests.judge_server import verdict
from tests.otlp import span
from tests.scheduler.configs import GROUNDED, KEYWORD, answer, configure

SORRY = KEYWORD | {"keyword": "sorry"}


def calls(hits, misses, first=1):
    return [
        span(trace_id=first + n, span_id=1, output=text)
        for n, text in enumerate(["refund"] * hits + ["sorry"] * misses)
    ]


def label(project, trace_id, **said):
    ids = {"trace_id": f"{trace_id:032x}", "span_id": f"{1:016x}"}
    project.store.annotate([Annotation(name="e", scope="span", annotator="human", **ids, **said)])


def matching(project, where):
    return [int(id, 16) for id in sorted(project.store.traces(where)["trace_id"])]


def weighted_mean(store):
    return store.rows("SELECT sum(score * weight) / sum(weight) AS mean FROM results WHERE monitor = 'm'")[0]["mean"]


def test_the_current_version_wins_after_a_revert_and_an_older_one_only_fills_gaps(project):
    configure(project)
    project.send(*calls(1, 1))
    (first,) = project.cli("backfill", "m", "--json").json
    project.send(*calls(0, 1, first=3))
    configure(project, SORRY)
    (second,) = project.cli("backfill", "m", "--json").json
    assert matching(project, "annotations['e'].score = 1") == [2, 3]

    configure(project)
    project.monitor()

    expected = [(1, first["version"], True), (0, first["version"], True), (1, second["version"], False)]
    assert project.sql("SELECT score, version, current FROM results ORDER BY trace_id") == expected
    assert project.sql("SELECT weight FROM results ORDER BY trace_id") == [(1,), (1,), (None,)]
    assert matching(project, "annotations['e'].score = 1 AND annotations['e'].current") == [1]
    project.cli("export", "all.jsonl")
    exported = map(json.loads, (project.path / "all.jsonl").read_text().splitlines())
    assert [(row["eval.e.score"], row["eval.e.version"], row["eval.e.current"]) for row in exported] == expected


def test_a_trial_counts_for_nothing_until_it_is_adopted(project):
    configure(project, SORRY)
    shutil.move("spanjudge.yaml", "try.yaml")
    configure(project)
    project.send(span(trace_id=1, input="Why?", output="refund"), span(trace_id=2, input="How?", output="sorry"))
    project.cli("backfill", "m")
    project.write(
        "other.yaml",
        (project.path / "try.yaml")
        .read_text()
        .replace('"evaluators": {', '"evaluators": {"new": {"use": "json_parsable"}, '),
    )

    project.cli("diff", "m", "--config", "try.yaml")
    project.cli(
        "diff",
        "m",
        "--config",
        "other.yaml",
        "--candidate",
        "new",
        "--against",
        project.sql("SELECT version FROM results")[0][0],
    )
    project.cli("preview", "m", "--run", "--config", "try.yaml")
    project.cli("backfill", "m", "--dry-run", "--config", "try.yaml")

    assert project.sql("SELECT count(*) FROM annotations") == [(6,)]
    assert project.sql("SELECT name, score FROM results ORDER BY trace_id") == [("e", 1), ("e", 0)]
    frame = project.store.spans().get_spans_dataframe()
    assert (list(frame["eval.e.score"]), "eval.new.score" in frame) == ([1, 0], False)
    project.cli("dataset", "add", "good", "--where", "annotations['e'].score = 1")
    assert [example.input for example in get_dataset("good").examples] == ["Why?"]

    assert project.cli("backfill", "m", "--json", "--config", "try.yaml").json[0]["already_done"] == 2
    assert matching(project, "annotations['e'].score = 1") == [2]


def test_a_backfill_with_another_config_does_not_displace_what_a_server_runs(project):
    configure(project)
    project.monitor()
    project.send(*calls(1, 1))
    project.monitor()
    configure(project, SORRY)

    with project.store.folder.lock("server"):
        project.cli("backfill", "m")

    assert matching(project, "annotations['e'].score = 1") == [1]


def test_an_error_on_newer_inputs_replaces_a_score_until_a_retry_works(project, judge):
    configure(project, {"use": "resolution"}, judge=judge, scope="session")
    judge.respond = lambda request: "not JSON" if "worse" in request.prompt else verdict("resolved")
    project.send(span(trace_id=1, session_id="s", input="Hi", output="Done."))
    project.cli("backfill", "m")
    project.send(span(trace_id=2, session_id="s", input="It got worse", output="No."))

    project.cli("backfill", "m", code=1)

    assert project.sql("SELECT status, score, weight FROM results") == [("error", None, None)]
    assert project.sql("SELECT status FROM annotations") == [("error",)]
    assert (project.ledger()["scored"], project.ledger()["failed"]) == (0, 1)
    judge.respond = lambda request: verdict("unresolved")
    project.cli("backfill", "m")
    assert project.sql("SELECT status, label FROM results") == [("ok", "unresolved")]


def test_a_persons_label_has_its_score_and_their_score_its_label(project, judge):
    configure(project, GROUNDED, judge=judge)
    project.send(*(answer(n, span_id=1) for n in range(1, 6)))
    project.cli("backfill", "m")
    label(project, 1, label=" Hallucinated")
    label(project, 2, score=1, identifier="a")
    label(project, 2, explanation="a note is no verdict", identifier="b")
    label(project, 3, explanation="nor is this")
    label(project, 4, label="unsure")

    assert project.sql("SELECT annotator, label, score, weight FROM results ORDER BY trace_id") == [
        *[("human", "hallucinated", 1, 1)] * 2,
        ("llm", "factual", 0, 1),
        ("human", "unsure", None, None),
        ("llm", "factual", 0, 1),
    ]
    assert matching(project, "annotations['e'].label = 'hallucinated'") == [1, 2]
    assert matching(project, "annotations['e'].score = 1") == [1, 2]
    assert weighted_mean(project.store) == 0.5


def test_weights_give_the_reports_mean_in_each_of_several_folders(project):
    configure(project)
    project.send(*calls(20, 0))
    project.cli("backfill", "m")
    project.send(*calls(0, 200, first=100))
    project.cli("backfill", "m", "--sample", "0.25")
    project.cli("backfill", "m", "--where", f"trace_id < '{200:032x}'")
    (line,) = project.cli("report", "m", "--json").json

    assert weighted_mean(project.store) == pytest.approx(line["mean"])
    assert project.sql("SELECT count(weight), count(*) > count(weight) FROM results") == [(line["n"], True)]

    project.store.folder.path.rename("first")
    del project.store
    project.send(*calls(10, 0, first=1_000))
    project.cli("backfill", "m")  # its range of `seq` also spans the first folder's
    both = Store(["first", ".spanjudge"])
    assert weighted_mean(both) == pytest.approx(30 / (30 + (line["n"] - 20) * 4))
    assert len(both.spans("annotations['e'].score = 1")) == 30


def test_a_retrieval_has_one_row_in_which_people_win_and_versions_do_not_mix(project):
    project.send(span(kind="RETRIEVER", trace_id=1, span_id=1, documents=["refund", "sorry"]))
    for evaluator in (KEYWORD, SORRY):
        configure(project, evaluator | {"input_mapping": {"output": "document"}}, scope="document")
        project.cli("backfill", "m")
    assert project.sql("SELECT precision, mrr, current FROM retrievals") == [(0.5, 0.5, True)]

    ids = {"trace_id": f"{1:032x}", "span_id": f"{1:016x}", "position": 0}
    project.store.annotate([Annotation(name="e", scope="document", annotator="human", label="true", **ids)])

    assert project.sql("SELECT precision, mrr FROM retrievals") == [(1, 1)]


@pytest.mark.parametrize(
    "path",
    [
        "attributes['metadata'].tenant",
        "attributes.metadata.tenant",
        "(attributes->'metadata'->>'tenant')",
        "(attributes->>'$.metadata.tenant')",
    ],
)
def test_a_path_into_attributes_means_the_same_in_sql_as_in_a_filter(project, path):
    project.send(
        span(trace_id=1, attributes={"metadata": '{"tenant": "a"}'}),
        span(trace_id=2, attributes={"metadata.tenant": "a"}),
        span(trace_id=3, attributes={"metadata": "not JSON"}),
    )

    assert matching(project, f"{path} = 'a'") == [1, 2]
    assert project.sql(f"SELECT {path}, count(*) FROM spans WHERE {path} = 'a' GROUP BY {path}") == [("a", 2)]


def test_sql_names_a_path_leaves_text_alone_and_points_to_results(project):
    project.send(span(attributes={"app.tier": "gold"}))

    assert project.store.rows("SELECT s.attributes.app.tier, 'attributes.a.b' AS text FROM spans s") == [
        {"app.tier": "gold", "text": "attributes.a.b"}
    ]
    with pytest.raises(UsageError, match="JOIN results"):
        project.store.rows("FROM spans WHERE annotations['e'].score = 1")


@pytest.mark.parametrize(("scope", "field"), [("span", "input"), ("document", "document")])
def test_a_monitor_whose_filter_reads_the_trace_waits_for_its_root(project, scope, field):
    where = "kind = 'RETRIEVER' AND trace.output IS NULL"
    configure(project, KEYWORD | {"input_mapping": {"output": field}}, scope=scope, where=where)
    project.monitor()
    project.send(
        *(span(kind="RETRIEVER", trace_id=n, parent_id=1, input="refund", documents=["refund"]) for n in (1, 2))
    )
    project.monitor(after_s=60)
    project.send(
        span(kind="AGENT", trace_id=1, span_id=1, output="Done."),
        span(kind="AGENT", trace_id=2, span_id=1, output=None),
    )
    project.monitor(after_s=60)

    assert project.sql("SELECT trace_id, score, weight FROM results") == [(f"{2:032x}", 1, 1)]
    assert (project.ledger()["scored"], project.ledger()["waiting"]) == (1, 0)


def test_a_query_gets_the_weights_however_it_reaches_them(project):
    configure(project)
    project.send(*calls(1, 0))
    project.cli("backfill", "m")
    label(project, 1, score=0.5)  # whose monitor, too, comes from the weights

    queries = [
        'SELECT "WEIGHT" = 1 FROM Results',
        "SELECT monitor = 'm' FROM results",
        "SELECT weight.abs() = 1 FROM results",
        "SELECT COLUMNS('we.*') = 1 FROM results",
        "SELECT to_json(r) LIKE '%ght\":1%' FROM results r",
        "SELECT #18 = 1 FROM results",
        "SELECT count(*) = 1 FROM results JOIN (VALUES (1)) v(weight) USING (weight)",
        "SELECT score = 0.5 FROM results",
    ]
    assert [query for query in queries if project.sql(query) != [(True,)]] == []
