"""The evaluation process stepped by hand on the project's clock, and an endpoint for it to post to."""

import asyncio
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def extend_config(project, **sections):
    project.configure(json.dumps(json.loads((project.path / "spanjudge.yaml").read_text()) | sections, indent=1))


def set_clock(project, *, hour):
    """Move on to that hour of tomorrow, UTC."""
    project.skew_s = 86_400 - time.time() % 86_400 + hour * 3_600


def run_once(project, after_s=60, **options):
    """Start the process, step it and stop it, so that each call follows a restart."""

    async def run():
        async with project.evaluation() as step:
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
