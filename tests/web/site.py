"""One running server that the tests of the API, the pages and the browser share. Each test has its own project."""

import json
import secrets
from contextlib import contextmanager
from urllib.parse import urlencode

from tests import otlp
from tests.judge_server import JudgeServer
from tests.project import Project
from tests.server import eventually

CONFIG = """
    judges:
      default: {model: test-judge, base_url: "%s", price: {input: 1, output: 1}}
      dear: {model: test-judge, base_url: "%s", price: {input: 1000000, output: 1}}
    evaluators:
      refund: {use: contains_keyword, keyword: refund}
      relevant: {use: relevance}
      too_dear: {use: relevance, judge: dear}
      fragile: {python: "checks:fragile"}
    monitors:
      refunds: {where: "starts_with(project, 'watched') AND kind = 'LLM'", evaluators: [refund]}
      answers: {scope: trace, quiet: 0s, where: "starts_with(project, 'judged')", evaluators: [relevant]}
    alerts:
      silence: {monitor: refunds, no_data: 24h}
"""
CHECKS = """
    import os

    def fragile(output):
        if output == "exit":
            os._exit(3)
        return len(output)
"""
MARKUP = """<img src=x onerror="window.hit=1"><script>window.hit=1</script>'"{{7*7}}&amp;"""


def unique(prefix):
    return f"{prefix}_{secrets.token_hex(4)}"


class Site:
    def __init__(self, project, server, judge):
        self.project, self.server, self.judge, self.url = project, server, judge, server.url

    def call(self, method, path, body=None, *, status=200, **query):
        """The JSON reply, which must have this status."""
        sent = body if body is None or isinstance(body, bytes) else json.dumps(body)
        address = f"{path}?{urlencode(query)}" if query else path
        code, reply = self.server.request(method, address, sent, {"Content-Type": "application/json"})
        assert code == status, reply
        return json.loads(reply) if reply else None

    def get(self, path, **options):
        return self.call("GET", path, **options)

    def post(self, path, body=None, **options):
        return self.call("POST", path, body, **options)

    def page(self, path, *, status=200, **query):
        address = f"{path}?{urlencode(query)}" if query else path
        code, reply = self.server.request("GET", address, None, {"Accept": "text/html"})
        assert code == status, reply
        return reply.decode()

    def send(self, *spans, project):
        """Export the spans, and wait until they are stored."""
        self.server.export(otlp.request(*spans, project=project))
        self.project.store.writer.catch_up()
        self.post("/v1/annotations", {"data": []})  # on a busy machine, totals from before would be kept for a while

    def annotations(self, count, **query):
        """Wait until there are that many."""
        return eventually(lambda: len(found := self.get("/v1/annotations", **query)["data"]) >= count and found)

    def finished(self, run):
        return eventually(lambda: (now := self.get(f"/v1/backfills/{run['id']}"))["state"] != "running" and now)


@contextmanager
def running_site(folder):
    project = Project(folder)
    with JudgeServer() as judge:
        project.configure(CONFIG % (judge.url, judge.url))
        project.write("checks.py", CHECKS)
        try:
            server = project.serve("--data", ".spanjudge", "--config", "spanjudge.yaml", env={"OPENAI_API_KEY": "none"})
            yield Site(project, server, judge)
            assert "Traceback" not in server.log, server.log
        finally:
            project.close()
