import json

from prometheus_client.parser import text_string_to_metric_families

from tests.otlp import request, span
from tests.scheduler.configs import configure
from tests.scheduler.process import endpoint, extend_config
from tests.server import eventually


def scrape(server):
    status, body = server.request("GET", "/metrics")
    assert status == 200
    return {
        (sample.name.removeprefix("spanjudge_"), *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(body.decode())
        for sample in family.samples
    }


def test_a_server_alerts_forwards_and_shows_the_ledger_to_prometheus(project):
    with endpoint() as hook, endpoint() as collector:
        configure(project, where="kind = 'LLM'")
        alert = {"monitor": "m", "threshold": 0.9, "webhook": hook.url, "every": "200ms"}
        extend_config(project, alerts={"a": alert}, forward={"endpoint": collector.url})
        server = project.serve()
        assert scrape(server)["spans_received_total",] == 0
        server.export(request(*(span(output="sorry") for _ in range(50)), span(output=None), span(kind="TOOL")))
        eventually(lambda: hook.accepted and collector.accepted)
        eventually(lambda: scrape(server)["monitor_targets", "m", "scored"] == 50)

    figures, ledger = scrape(server), project.ledger()
    assert json.loads(hook.accepted[0][2])["state"] == "firing"
    for stage, count in {"scored": 50, "skipped": 1, "filtered_out": 1, "waiting": 0}.items():
        assert figures["evaluator_targets", "e", "m", stage] == ledger[stage] == count
    assert figures["spans_received_total",] == figures["spans_stored",] == figures["monitor_seen", "m"] == 52
    assert (figures["alert_firing", "a", "e", "m"], figures["config_error",]) == (1, 0)
    assert {("lag_seconds", "e", "m"), ("spend_today_usd", "m"), ("inbox_bytes",)} <= figures.keys()

    project.configure("monitors: [")
    eventually(lambda: scrape(server)["config_error",] == 1)
