"""A real S3 server on loopback, behind a relay that counts the bytes and can lose requests."""

import http.client
import os
import secrets
import socket
import subprocess
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler

import psutil
from obstore.store import S3Store

from tests.cutting_proxy import serving
from tests.server import eventually

BUCKET = "backups"


@dataclass
class Exchange:
    method: str
    path: str
    sent: int
    received: int = 0


class S3:
    def __init__(self, port, keys):
        self.port, self._keys = port, keys
        self.exchanges = []
        self.reset()

    def reset(self):
        """`before` and `after` are given each exchange. If one returns true, the connection is dropped there."""
        self.before = self.after = lambda exchange: False
        self.exchanges.clear()

    def environment(self, endpoint):
        return {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": self._keys[0],
            "AWS_SECRET_ACCESS_KEY": self._keys[1],
        }

    def client(self, url):
        """Past the relay."""
        return S3Store.from_url(
            url,
            endpoint=f"http://127.0.0.1:{self.port}",
            access_key_id=self._keys[0],
            secret_access_key=self._keys[1],
            client_options={"allow_http": True},
        )

    def objects(self, url):
        client = self.client(url)
        return {each["path"]: bytes(client.get(each["path"]).bytes()) for each in client.list().collect()}


@contextmanager
def s3_server(folder):
    """Needs `minio` on the PATH. Yields the server, with the variables that reach it in `env`."""
    (folder / "data" / BUCKET).mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    keys = secrets.token_hex(8), secrets.token_hex(16)
    env = {"MINIO_ROOT_USER": keys[0], "MINIO_ROOT_PASSWORD": keys[1], "HOME": str(folder), "PATH": os.environ["PATH"]}
    env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off", "MINIO_CI_CD": "on"}
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", str(folder / "data")]
    with (folder / "log").open("w") as log, subprocess.Popen(command, env=env, stdout=log, stderr=log) as process:

        def is_ready():
            assert process.poll() is None, (folder / "log").read_text()
            if not any(each.laddr.port == port for each in psutil.Process(process.pid).net_connections()):
                return False
            with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
                connection.request("GET", "/minio/health/cluster")
                return connection.getresponse().status == 200

        try:
            eventually(is_ready)
            server = S3(port, keys)
            with serving(_relay(server)) as endpoint:
                server.env = server.environment(endpoint)
                yield server
        finally:
            process.kill()


def _relay(server):
    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.exchanges.append(exchange := Exchange(self.command, self.path, len(body)))
            if server.before(exchange):
                return
            with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as upstream:
                upstream.request(self.command, self.path, body, dict(self.headers))
                reply = upstream.getresponse()
                content = reply.read()
            exchange.received = len(content)
            if server.after(exchange):
                return
            with suppress(ConnectionError):  # the client was killed
                self.send_response_only(reply.status)
                for name, value in reply.getheaders():
                    if name.lower() not in ("transfer-encoding", "content-length", "connection"):
                        self.send_header(name, value)
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

        do_GET = do_PUT = do_POST = do_DELETE = relay  # noqa: N815

    return Handler
