"""The evaluation process stepped by hand on the project's clock, and an endpoint for it to post to."""

import asyncio
import json
import threading
import time
from contextlib import asynccontextmanager, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from spanjudge.config import load_config
from spanjudge.scheduler.live import LiveEvaluator
from spanjudge.scheduler.pipeline import Pipeline, running
from spanjudge.server.evaluation import Plan, periodic_tasks


def extend_config(project, **sections):
    project.configure(json.dumps(json.loads((project.path / "spanjudge.yaml").read_text()) | sections, indent=1))


def set_clock(project, *, hour):
    """Move on to that hour of tomorrow, UTC."""
    project.skew_s = 86_400 - time.time() % 86_400 + hour * 3_600


@asynccontextmanager
async def started(project):
    """Yields `step(after_s)`, which moves the clock on and does all that the process would do by then."""
    config = load_config(None)
    plan = Plan(
        [evaluator for own in config.all_monitors().values() for evaluator in own], config.alerts, config.forward
    )
    async with running(project.store) as engine:
        engine.state.start(plan.evaluators)
        live = [LiveEvaluator(Pipeline(engine, evaluator)) for evaluator in plan.evaluators]
        beside = periodic_tasks(engine, plan, live)

        async def step(after_s=60, *, evaluate=True):
            for evaluator in live if evaluate else ():
                while await evaluator.step():
                    await evaluator.finish()
            project.store.writer.catch_up()
            project.skew_s += after_s
            for chore, _ in beside:
                await chore()

        yield step


def run_once(project, after_s=60, **options):
    """Start the process, step it and stop it, so that each call follows a restart."""

    async def run():
        async with started(project) as step:
            await step(after_s, **options)

    asyncio.run(run())


@contextmanager
def endpoint():
    """Answers on loopback with `status`, `headers` and `reply`, and keeps `accepted` as (path, headers, body)."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if server.status == 200:
                server.accepted.append((self.path, self.headers, body))
            self.send_response(server.status)
            for name, value in (server.headers | {"Content-Length": len(server.reply)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(server.reply)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.accepted, server.url = 200, [], f"http://127.0.0.1:{server.server_port}"
        server.headers, server.reply = {}, b""
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
