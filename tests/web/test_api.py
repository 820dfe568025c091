import csv
import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote
from uuid import uuid4

import pytest

from spanjudge.config import load_config
from spanjudge.scheduler.saved import SavedMonitor, write_saved
from tests.otlp import new_span_id, new_trace_id, span
from tests.server import eventually
from tests.web.site import unique

KEYWORD = {"use": "contains_keyword", "keyword": "yes"}


def turn(question, answer, *, age_s=10, ms=100, tokens=10, session_id=None):
    """A trace of two spans, whose root repeats the model call's usage."""
    trace_id, root, start_ns = new_trace_id(), new_span_id(), time.time_ns() - age_s * 10**9
    shared = {"trace_id": trace_id, "input": question, "output": answer, "session_id": session_id, "start_ns": start_ns}
    shared |= {"end_ns": start_ns + ms * 10**6, "attributes": {"llm.token_count.prompt": tokens}}
    return [span("agent", kind="AGENT", span_id=root, **shared), span(parent_id=root, **shared)]


def inputs(page):
    return [row["input"] for row in page["data"]]


def test_traces_are_filtered_searched_sorted_and_paged(site):
    project = unique("shop")
    site.send(
        *turn("old", "Costs 5% (net)", age_s=7_200, ms=900, tokens=30),
        *turn("middle", "ÉCLAIR's gone", age_s=60, ms=50, tokens=50),
        *turn("new", "fine", age_s=10, ms=300, tokens=10),
        project=project,
    )

    def found(**query):
        return inputs(site.get("/v1/traces", project=project, **query))

    assert found() == ["new", "middle", "old"]
    assert found(order="asc") == ["old", "middle", "new"]
    assert found(sort="duration") == ["old", "new", "middle"]
    assert found(sort="tokens") == ["middle", "old", "new"]
    assert found(since="1h") == ["new", "middle"]
    assert found(where="kind = 'LLM' AND duration_ms > 100") == ["new", "old"]
    assert found(search="éclair's") == ["middle"]
    assert found(search="5% (NET)") == ["old"]
    assert found(search="5. .net") == []
    first = site.get("/v1/traces", project=project, limit=2)
    last = site.get("/v1/traces", project=project, limit=2, offset=first["next_offset"])
    assert (inputs(first), inputs(last), last["next_offset"]) == (["new", "middle"], ["old"], None)
    assert (last["data"][0]["span_count"], last["data"][0]["prompt_tokens"]) == (2, 30)


def test_a_trace_a_span_and_a_session_are_read_by_id(site):
    session = unique("a/b ?")
    spans = turn("first", "one", age_s=20, session_id=session)
    site.send(*spans, *turn("second", "two", session_id=session), project=unique("shop"))
    trace_id, span_id = spans[1].trace_id.hex(), spans[1].span_id.hex()

    trace = site.get(f"/v1/traces/{trace_id.upper()}", limit=1)

    assert (trace["trace"]["output"], len(trace["spans"]), trace["next_offset"]) == ("one", 1, 1)
    assert site.get(f"/v1/traces/{trace_id}/spans/{span_id}")["input_messages"][0]["content"] == "first"
    assert inputs(site.get(f"/v1/sessions/{quote(session, safe='')}")) == ["first", "second"]
    assert "no stored trace" in site.get(f"/v1/traces/{new_trace_id()}", status=404)["detail"]


def test_an_export_has_the_scores(site):
    project = unique("watched")
    site.send(sent := span(output="A refund."), project=project)
    site.annotations(1, span_id=sent.span_id.hex())

    (row,) = csv.DictReader(io.StringIO(site.page("/v1/export", project=project, format="csv")))

    assert (row["output"], row["eval.refund.score"]) == ("A refund.", "1.0")


def test_a_phoenix_annotation_may_come_before_its_span(site):
    sent, project = span(output="Hi"), unique("shop")
    annotation = {"span_id": sent.span_id.hex(), "name": "thumbs", "annotator_kind": "HUMAN", "identifier": "a"}
    for label in ("down", "up"):
        result = {"result": {"label": label, "score": 1, "explanation": "Liked it"}, "metadata": {"from": "app"}}
        assert len(site.post("/v1/span_annotations", {"data": [annotation | result]}, sync="true")["data"]) == 1
    assert site.get("/v1/annotations", span_id=sent.span_id.hex())["data"][0]["trace_id"] is None

    site.send(sent, span(output="Other"), project=project)

    (row,) = site.get("/v1/annotations", trace_id=sent.trace_id.hex())["data"]
    assert (row["label"], row["annotator"], row["metadata"]) == ("up", "human", {"from": "app"})
    (liked,) = site.get("/v1/spans", project=project, where="annotations['thumbs'].label = 'up'")["data"]
    assert liked["output"] == "Hi"


def test_results_has_one_row_for_a_target_that_several_have_judged(site):
    name, ids = uuid4().hex, {"trace_id": uuid4().hex}
    for annotator, score in (("human", 0), ("llm", 1)):
        site.post("/v1/annotations", {"data": [{"name": name, "annotator": annotator, "score": score, **ids}]})

    assert len(site.get("/v1/annotations", name=name)["data"]) == 2
    (row,) = site.get("/v1/results", name=name)["data"]
    assert (row["annotator"], row["score"], row["current"], row["weight"]) == ("human", 0, True, None)


def test_annotations_take_their_scope_from_their_ids_and_are_paged(site):
    name, ids = unique("note"), {"trace_id": new_trace_id(), "span_id": new_span_id()}
    targets = [ids | {"position": 0}, ids, {"trace_id": ids["trace_id"]}, {"session_id": "s"}]
    site.post("/v1/annotations", {"data": [{"name": name, "score": 0.5, **target} for target in targets]})

    first = site.get("/v1/annotations", name=name, limit=3)
    second = site.get("/v1/annotations", name=name, limit=3, cursor=first["next_cursor"])

    assert [row["scope"] for row in first["data"] + second["data"]] == ["session", "trace", "span", "document"]
    assert second["next_cursor"] is None


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/v1/annotations", {"data": [{"name": "n", "score": 1}]}, 422, "give a span_id"),
        ("/v1/annotations", {"data": [{"name": "n", "span_id": "1" * 16}]}, 422, "give a score"),
        ("/v1/annotations", {"data": [{"name": "n", "score": 1, "span_id": "xyz"}]}, 422, "data.0.span_id"),
        ("/v1/annotations", b'{"data": [{"name": "n", "score": NaN}]}', 400, "not valid JSON"),
        ("/v1/annotations", b'{"data": [{"name": "\\ud800"}]}', 400, "not valid JSON"),
        pytest.param("/v1/annotations", b"[" * 100_000, 400, "not valid JSON", id="deep"),
        pytest.param("/v1/annotations", b" " * ((8 << 20) + 1), 413, "8 MiB", id="large"),
        ("/v1/backfills", {"monitor": "refunds", "sampel": 1}, 422, "did you mean 'sample'"),
        ("/v1/evaluators/relevence/evaluate", {}, 404, "did you mean 'relevance'"),
        ("/v1/evaluators/contains_keyword/evaluate", {"output": "x"}, 400, "keyword: this key is required"),
        ("/v1/monitors", {"name": "m", "evaluator": {"python": "os:getcwd"}}, 422, "only be set in the config file"),
        ("/v1/monitors", {"name": "m", "evaluator": {"metric": "spanjudge.yaml"}}, 422, "only be set in the config"),
        ("/v1/monitors", {"name": "m", "evaluator": {"use": "relevance", "base_url": "x"}}, 422, "unknown key"),
        ("/v1/monitors", {"name": "m", "evaluator": {"use": "relevance", "judge": "x"}}, 400, "no judge 'x'"),
        ("/v1/monitors", {"name": "m", "evaluator": KEYWORD, "where": "knd = 1"}, 422, "did you mean kind"),
        ("/v1/monitors", {"name": "refunds", "evaluator": KEYWORD}, 409, "already"),
        ("/v1/monitors", {"name": "refund", "evaluator": KEYWORD}, 400, "the config file has"),
        ("/v1/backfills", {"monitor": "refunds", "since": "lately"}, 400, "is not a time"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(site, path, body, status, cause):
    assert cause in site.post(path, body, status=status)["detail"]


def test_a_filter_reads_nothing_but_spans(site):
    refusal = site.get("/v1/spans", where="(FROM read_text('spanjudge.yaml')) IS NULL", status=400)

    assert "may not use" in refusal["detail"]


def test_a_record_is_evaluated_by_name(site):
    def evaluate(name, **record):
        reply = site.post(f"/v1/evaluators/{name}/evaluate", record)
        return reply["status"], reply["score"], reply["label"]

    assert evaluate("refund", output="A refund.") == ("ok", 1, "true")
    assert evaluate("refund", input="No output") == ("skipped", None, None)
    assert [evaluate("contains_keyword", output="ab", keyword=word)[1] for word in "abcdefghija"] == [1, 1, *[0] * 8, 1]
    assert evaluate("hallucination", input="Q", reference="R", output="WRONG") == ("ok", 1, "hallucinated")


def test_users_code_that_ends_its_process_is_an_error_and_not_the_end_of_the_server(site):
    failed = site.post("/v1/evaluators/fragile/evaluate", {"output": "exit"})

    assert (failed["status"], failed["score"]) == ("error", None)
    assert site.post("/v1/evaluators/fragile/evaluate", {"output": "four"})["score"] == 4


def test_evaluating_a_record_keeps_to_the_budget(site):
    marker = unique("question")

    reply = site.post("/v1/evaluators/too_dear/evaluate", {"input": marker, "output": "A"})

    assert (reply["status"], reply["score"]) == ("error", None)
    assert "budget" in reply["explanation"]
    assert not any(marker in request.prompt for request in site.judge.requests)


def test_a_preview_shows_the_prompt_and_the_cost_and_calls_the_judge_only_when_asked(site):
    project = unique("shop")
    site.send(span(input=project, output="A"), span(input="No output"), project=project)
    trial = {"monitor": {"name": project, "evaluator": {"use": "relevance"}, "where": f"project = '{project}'"}}

    shown = site.post("/v1/previews", trial)

    assert (shown["forecast"]["targets"], shown["forecast"]["to_evaluate"]) == (2, 1)
    assert shown["forecast"]["cost_usd"] > 0
    assert project in str(shown["targets"][1]["prompt"])
    assert not any(project in request.prompt for request in site.judge.requests)
    assert [each["label"] for each in site.post("/v1/previews", trial | {"run": True})["targets"]] == [None, "relevant"]
    assert site.get("/v1/annotations", name=project)["data"] == []


def test_a_saved_monitor_runs_on_new_spans_until_it_is_paused_or_deleted(site):
    name = unique("saved")
    path, monitor = f"/v1/monitors/{name}", {"name": name, "evaluator": KEYWORD, "where": f"project = '{name}'"}
    site.post("/v1/monitors", monitor, status=201)
    site.send(span(output="yes, while on demand"), project=name)
    site.call("PUT", path, monitor | {"live": True})
    site.send(span(output="yes"), project=name)
    site.annotations(1, name=name)

    assert site.post(f"{path}/pause")["paused"]
    site.send(paused := span(output="yes, while paused"), project=name)

    ledger = site.get(f"{path}/ledger")
    assert (ledger["scored"], ledger["not_sampled"], ledger["waiting"]) == (1, 1, 0)
    assert site.get(f"{path}/report")["data"][0]["mean"] == 1
    (reason,) = [each for each in site.get(f"/v1/why/{paused.span_id.hex()}")["data"] if each["monitor"] == name]
    assert "paused" in reason["cause"]
    assert not site.post(f"{path}/resume")["paused"]
    assert name in load_config(site.project.path / "spanjudge.yaml", site.project.path / ".spanjudge").monitors
    site.call("DELETE", path, status=204)
    site.get(path, status=404)
    assert "config file" in site.call("DELETE", "/v1/monitors/refunds", status=409)["detail"]


def test_a_saved_monitor_that_no_longer_fits_the_config_is_left_out_with_the_reason(tmp_path):
    (config := tmp_path / "spanjudge.yaml").write_text("evaluators: {taken: {use: json_parsable}}")
    evaluators = {"fits": KEYWORD, "taken": KEYWORD, "judged": {"use": "relevance"}}
    write_saved(tmp_path, [SavedMonitor(name=name, evaluator=spec) for name, spec in evaluators.items()])

    loaded = load_config(config, tmp_path)

    assert (list(loaded.all_monitors()), loaded.evaluators["taken"].use) == (["fits"], "json_parsable")
    assert "no judge 'default'" in loaded.unusable["judged"]
    assert "the config file has" in loaded.unusable["taken"]


@pytest.mark.parametrize("how", ["cancel", "delete"])
def test_a_backfill_runs_once_and_when_it_is_stopped_keeps_the_calls_under_way(site, how):
    name, released, before = unique("slow"), threading.Event(), site.judge.calls
    monitor = {"name": name, "evaluator": {"use": "relevance"}, "where": f"project = '{name}'"}
    site.send(*(span(input=f"Question {n}?", output=name) for n in range(150)), project=name)
    site.post("/v1/monitors", monitor, status=201)
    site.judge.respond = lambda _: released.wait() and None
    with ThreadPoolExecutor(2) as clicks:
        try:
            run = site.post("/v1/backfills", {"monitor": name}, status=202)
            path = f"/v1/backfills/{run['id']}"
            assert "running already" in site.post("/v1/backfills", {"monitor": name}, status=409)["detail"]
            eventually(lambda: site.judge.calls > before)
            if how == "cancel":
                for _ in range(2):
                    clicks.submit(site.post, f"{path}/cancel")
            else:
                site.call("DELETE", f"/v1/monitors/{name}", status=204)
                site.post("/v1/monitors", monitor, status=201)
            eventually(lambda: "Cancelling" in site.page(path.removeprefix("/v1")))
        finally:
            released.set()
            site.judge.respond = None
    run = site.finished(run)
    (progress,) = run["evaluators"]

    assert run["state"] == "cancelled"
    assert 0 < progress["scored"] == site.judge.calls - before < 150
    assert progress["cost_usd"] == pytest.approx(site.get(f"/v1/monitors/{name}/ledger")["usd_total"])


def test_a_backfill_in_which_every_target_fails_has_failed(site):
    name = unique("failing")
    site.send(span(input="Why?", output=name), project=name)
    site.post(
        "/v1/monitors", {"name": name, "evaluator": {"use": "relevance"}, "where": f"project = '{name}'"}, status=201
    )
    site.judge.respond = lambda request: "no verdict" if name in request.prompt else None
    run = site.finished(site.post("/v1/backfills", {"monitor": name}, status=202))
    site.judge.respond = None

    assert (run["state"], run["error"]) == ("failed", f"every target of {name} failed")


def test_the_openapi_document_has_the_api_and_no_page(site):
    paths = site.get("/v1/openapi.json")["paths"]

    assert {"/v1/span_annotations", "/v1/evaluators/{name}/evaluate", "/v1/alerts"} <= paths.keys()
    assert all(path.startswith("/v1/") for path in paths)


def test_a_misspelt_parameter_is_refused_rather_than_ignored(site):
    assert "did you mean 'project'" in str(site.get("/v1/traces", projct="other", status=422))
