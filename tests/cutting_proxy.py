"""A proxy on loopback that loses replies, as a bad network does."""

import http.client
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def cutting_proxy(port, *, forgets=False):
    """Yields its address and the paths that it cut. Each POST is carried out, and its first reply cut in half.

    With `forgets`, the server does not know a repeat for one, as after a restart.
    """
    cut, seen = [], set()

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as upstream:
                headers = {
                    name: text for name, text in self.headers.items() if not forgets or name != "Idempotency-Key"
                }
                upstream.request(self.command, self.path, body, headers)
                reply = upstream.getresponse()
                content = reply.read()
            self.send_response(reply.status)
            self.send_header("Spanjudge-Protocol", reply.getheader("Spanjudge-Protocol", ""))
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if (key := self.headers["Idempotency-Key"]) and key not in seen:
                seen.add(key)
                cut.append(self.path)
                content = content[: len(content) // 2]
            self.wfile.write(content)

        do_GET = do_POST = relay  # noqa: N815

    with serving(Handler) as url:
        yield url, cut


@contextmanager
def serving(handler):
    handler.log_message = lambda *_: None
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
