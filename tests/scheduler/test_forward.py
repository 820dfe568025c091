import asyncio

import pandas as pd
import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest, ExportLogsServiceResponse

from spanjudge import SpanEvaluations
from spanjudge.scheduler.state import State
from spanjudge.storage.annotations import Annotation
from tests.judge_server import verdict
from tests.otlp import span
from tests.scheduler.configs import GROUNDED, answer, configure
from tests.scheduler.process import endpoint, extend_config, run_once
from tests.server import eventually


@pytest.fixture
def collector():
    with endpoint() as server:
        yield server


def events(collector):
    requests = (ExportLogsServiceRequest.FromString(body) for _, _, body in collector.accepted)
    return [record for request in requests for record in request.resource_logs[0].scope_logs[0].log_records]


def attributes(event):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in event.attributes}


def test_a_result_is_an_event_on_the_judged_span_and_a_failure_has_no_score(project, judge, collector, monkeypatch):
    monkeypatch.setenv("HEADERS", "authorization=Bearer%20abc, x-team=a")
    configure(project, GROUNDED, judge=judge, scope="trace", quiet=0)
    extend_config(project, forward={"endpoint": collector.url, "headers_env": "HEADERS"})
    judge.respond = lambda request: "not JSON" if "BROKEN" in request.prompt else verdict("factual", "It is there.")
    run_once(project)
    project.send(span(trace_id=1, span_id=9, parent_id=1), answer(1), answer(2, "BROKEN"), answer(3, None))
    run_once(project)

    scored, failed = sorted(events(collector), key=lambda event: event.trace_id)

    path, headers, _ = collector.accepted[0]
    assert (path, headers["authorization"], headers["x-team"]) == ("/v1/logs", "Bearer abc", "a")
    assert (scored.event_name, scored.trace_id[-1], scored.span_id[-1]) == ("gen_ai.evaluation.result", 1, 1)
    assert {key: value for key, value in attributes(scored).items() if key.startswith("gen_ai")} == {
        "gen_ai.evaluation.name": "e",
        "gen_ai.evaluation.score.value": 0.0,
        "gen_ai.evaluation.score.label": "factual",
        "gen_ai.evaluation.explanation": "It is there.",
    }
    assert attributes(failed).keys() & {"error.type", "gen_ai.evaluation.score.value"} == {"error.type"}


def test_each_new_result_is_sent_once_across_outages_and_restarts(project, collector):
    configure(project)
    run_once(project)
    project.send(span(output="from before forwarding began"))
    run_once(project)
    extend_config(project, forward={"endpoint": f"{collector.url}/v1/logs"})
    collector.status = 503
    project.send(*(span(trace_id=n + 1, output="a refund") for n in range(700)))
    run_once(project)
    assert State(project.store.folder).forward_error.get() == "the server answered 503"

    collector.status = 200
    run_once(project)
    run_once(project)

    assert sorted(int.from_bytes(event.trace_id) for event in events(collector)) == list(range(1, 701))
    assert State(project.store.folder).forward_error.get() is None


@pytest.mark.slow
def test_a_server_with_no_monitor_forwards_results_from_outside(project, collector):
    project.configure(f"forward: {{endpoint: '{collector.url}'}}")
    project.serve()

    project.store.annotate([Annotation(name="thumbs", scope="trace", trace_id=f"{1:032x}", score=1, annotator="human")])

    eventually(lambda: collector.accepted)
    assert [attributes(event)["gen_ai.evaluation.name"] for event in events(collector)] == ["thumbs"]


def test_a_trial_is_sent_only_once_it_is_adopted(project, collector):
    configure(project)
    extend_config(project, forward={"endpoint": collector.url})
    run_once(project)
    project.send(span(output="a refund"))
    run_once(project)
    project.write("try.yaml", (project.path / "spanjudge.yaml").read_text().replace('"refund"', '"sorry"'))

    project.cli("diff", "m", "--config", "try.yaml")
    run_once(project)

    assert [attributes(event)["gen_ai.evaluation.score.value"] for event in events(collector)] == [1]

    project.configure((project.path / "try.yaml").read_text())
    run_once(project)
    run_once(project)

    assert [attributes(event)["gen_ai.evaluation.score.value"] for event in events(collector)] == [1, 0]


def test_a_result_with_an_id_that_otlp_cannot_carry_holds_nothing_up(project, collector):
    configure(project)
    extend_config(project, forward={"endpoint": collector.url})
    run_once(project)
    ids = ["span-1", "ab" * 16, "cd" * 8]
    project.store.log_evaluations(SpanEvaluations("x", pd.DataFrame({"span_id": ids, "score": 1})))
    run_once(project)

    assert [event.span_id.hex() for event in events(collector)] == ["", "", "cd" * 8]


def test_a_busy_endpoint_is_left_alone_as_long_as_it_asks_and_what_it_rejects_is_counted(project, collector):
    configure(project)
    extend_config(project, forward={"endpoint": collector.url})

    async def run():
        async with project.evaluation() as step:
            collector.status, collector.headers = 429, {"Retry-After": 600}
            project.send(*(span(output="a refund") for _ in range(3)))
            await step()
            partial = {"rejected_log_records": 2, "error_message": "too old"}
            collector.status, collector.reply = (
                200,
                ExportLogsServiceResponse(partial_success=partial).SerializeToString(),
            )
            await step(590)
            assert collector.accepted == []
            await step(20)
            await step()

    asyncio.run(run())

    status = project.cli("status")
    assert len(events(collector)) == 3
    assert "2 results were refused, and left out: too old" in status.err
    assert "results not forwarded 2" in status.out


def test_imported_results_are_not_forwarded(project, collector):
    configure(project)
    extend_config(project, forward={"endpoint": collector.url})
    run_once(project)
    project.send(span(trace_id=1, output="a refund"))
    run_once(project)
    project.cli("export", "all.jsonl")
    project.cli("import", "all.jsonl")
    project.send(span(trace_id=2, output="a refund"))
    run_once(project)

    assert project.sql("SELECT count(*) FROM annotation_rows WHERE imported AND monitor IS NOT NULL") == [(1,)]
    assert [event.trace_id[-1] for event in events(collector)] == [1, 2]
