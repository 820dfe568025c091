"""The whole pipeline, as real processes."""

import re
import socket

import pytest
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from tests.otlp import request, span
from tests.scheduler.configs import GROUNDED, answers, configure, stall_after
from tests.server import eventually, is_gone


def count(project, table):
    return project.sql(f"SELECT count(*) FROM {table}")[0][0]


def test_spans_from_the_stock_sdk_are_evaluated_and_joined_back(project):
    configure(project, where="kind = 'LLM'")
    server = project.serve()
    exporters = {
        "over-http": HttpExporter(endpoint=f"{server.url}/v1/traces"),
        "over-grpc": GrpcExporter(endpoint=f"127.0.0.1:{server.grpc_port}", insecure=True),
    }
    for name, exporter in exporters.items():
        provider = TracerProvider(resource=Resource({"service.name": name}))
        provider.add_span_processor(BatchSpanProcessor(exporter))
        tracer, reply = (
            provider.get_tracer("bot"),
            {"openinference.span.kind": "LLM", "output.value": "Your refund is sent."},
        )
        with tracer.start_as_current_span("request"):
            tracer.start_span("chat", attributes=reply).end()
        provider.shutdown()
    eventually(lambda: count(project, "annotations") == 2)

    joined = "SELECT s.project, a.label FROM spans s JOIN annotations a USING (trace_id, span_id) ORDER BY 1"
    assert project.sql(joined) == [("over-grpc", "true"), ("over-http", "true")]
    frame = project.store.spans().get_spans_dataframe()
    assert frame.groupby("name")["eval.e.score"].sum().to_dict() == {"chat": 2, "request": 0}

    children = server.children()
    assert server.stop() == 0
    eventually(lambda: all(map(is_gone, children)))
    assert "Traceback" not in server.log


def test_nothing_acknowledged_is_lost_or_doubled_by_a_kill_straight_after_the_acknowledgement(project):
    configure(project)
    server = project.serve()
    bodies = [request(*answers(100, first=1 + 100 * n)) for n in range(5)]
    for body in bodies:
        server.export(body)
    server.kill()
    server.start()
    server.export(bodies[0])
    eventually(lambda: count(project, "annotations") == 500)

    assert project.sql("SELECT count(*), count(DISTINCT trace_id) FROM spans") == [(500, 500)]
    assert (project.ledger()["scored"], project.ledger()["seen"]) == (500, 500)


def test_after_a_kill_during_evaluation_each_span_has_one_annotation_and_no_reply_is_paid_twice(project, judge):
    configure(project, GROUNDED, judge=judge)
    stall_after(judge, 10)
    server = project.serve()
    server.export(request(*answers(40)))
    eventually(lambda: count(project, "annotations") == 10)
    server.kill()
    judge.respond, before = None, judge.calls
    server.start()
    eventually(lambda: count(project, "annotations") == 40)

    assert project.sql("SELECT count(DISTINCT trace_id) FROM annotations WHERE status = 'ok'") == [(40,)]
    assert judge.calls - before == 30


def test_a_dead_child_is_replaced_and_no_child_outlives_the_server(project):
    project.write("checks.py", "def check(output): return True")
    configure(project, {"python": "checks:check"})
    server = project.serve()
    server.export(request(span(output="x")))
    eventually(lambda: count(project, "annotations") == 1)
    for child in server.children():
        if "execution.worker" in " ".join(child.cmdline()):
            child.kill()
    server.export(request(span(output="x")))
    eventually(lambda: count(project, "annotations") == 2)

    children = server.children()
    server.process.kill()
    server.process.wait()
    eventually(lambda: all(map(is_gone, children)))


def test_a_backfill_that_dies_has_failed_and_none_outlives_the_server(project, judge):
    configure(project, GROUNDED, judge=judge)
    project.send(*answers(2))
    stall_after(judge, 0)
    server = project.serve()

    def backfill():
        before = judge.calls
        server.request("POST", "/v1/backfills", '{"monitor": "m"}', {"Content-Type": "application/json"})
        eventually(lambda: judge.calls > before)
        (process,) = (child for child in server.children() if "backfill" in child.cmdline())
        return process

    backfill().kill()
    eventually(lambda: b"its process ended with code -9" in server.request("GET", "/v1/backfills")[1])

    orphan = backfill()
    server.process.kill()
    server.process.wait()
    eventually(lambda: is_gone(orphan))


def test_a_judge_that_lacks_its_key_is_named_once_at_the_start_and_at_a_reload(project):
    def write(variable):
        project.configure(f"""
            judges:
              hosted: {{model: gpt-4o-mini}}
              named: {{model: gpt-4o-mini, base_url: "http://127.0.0.1:1", api_key_env: {variable}}}
              keyed: {{model: gpt-4o-mini, base_url: "http://127.0.0.1:1", api_key_env: SET_KEY}}
              own: {{model: gpt-4o-mini, base_url: "http://127.0.0.1:1"}}
              local: {{provider: ollama, model: llama3, price: {{input: 0, output: 0}}}}
              unused: {{model: gpt-4o-mini}}
            evaluators:
              a: {{use: relevance, judge: hosted}}
              b: {{use: relevance, judge: hosted}}
              c: {{use: relevance, judge: named}}
              d: {{use: relevance, judge: keyed}}
              e: {{use: relevance, judge: own}}
              f: {{use: relevance, judge: local}}
            monitors:
              m: {{evaluators: [a, b, c, d, e, f]}}
        """)

    def warned():
        return re.findall(r"WARNING the judge (\w+) has no API key.* variable (\w+)", server.log)

    write("FIRST_KEY")
    # No span is sent, so no judge is called.
    server = project.serve(env={"OPENAI_API_KEY": " ", "OPENAI_BASE_URL": "", "OLLAMA_API_KEY": "", "SET_KEY": "k"})
    assert warned() == [("hosted", "OPENAI_API_KEY"), ("named", "FIRST_KEY")]

    write("SECOND_KEY")
    eventually(lambda: "reloaded" in server.log)
    assert warned()[2:] == [("hosted", "OPENAI_API_KEY"), ("named", "SECOND_KEY")]


def test_commands_work_beside_a_server_and_a_second_server_is_refused(project):
    configure(project)
    project.serve()
    (project.path / "old.pb").write_bytes(request(span(output="a refund")))
    project.cli("import", "old.pb")
    project.cli("backfill", "m")

    assert project.cli("sql", "SELECT label FROM annotations", "--json").json == [{"label": "true"}]
    with project.spawn("serve", "--http", "127.0.0.1:0", "--grpc", "127.0.0.1:0") as second:
        assert "another server is running" in second.communicate()[1]
    assert second.returncode == 1


@pytest.mark.parametrize(("busy", "free"), [("--http", "--grpc"), ("--grpc", "--http")])
def test_a_busy_port_is_an_error(project, busy, free):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with project.spawn("serve", busy, address, free, "127.0.0.1:0") as server:
            _, said = server.communicate()

    assert (server.returncode, address in said, "Traceback" in said) == (1, True, False)
