"""`spanjudge serve` as real processes on loopback."""

import http.client
import os
import re
import signal
import sqlite3
import ssl
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil

COMMAND = str(Path(sys.executable).with_name("spanjudge"))


def eventually(condition, timeout_s=90):
    """Wait for another process to make the condition true, and return its value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    def __init__(self, folder, arguments=(), env=None):
        self._folder, self._arguments, self._env = folder, arguments, env or {}
        self.process = None

    @property
    def log(self):
        return (self._folder / "server.log").read_text()

    @property
    def url(self):
        return f"{self.scheme}://127.0.0.1:{self.http_port}"

    def start(self):
        self.launch()
        eventually(lambda: self.request("GET", "/healthz")[0] == 200)

    def launch(self):
        """Return as soon as it listens."""
        command = [COMMAND, "serve", "--http", "127.0.0.1:0", "--grpc", "127.0.0.1:0", *self._arguments]
        with (self._folder / "server.log").open("w") as log:
            self.process = subprocess.Popen(
                command, cwd=self._folder, env=os.environ | self._env, stdout=log, stderr=log, start_new_session=True
            )

        def ports():
            assert self.process.poll() is None, self.log
            return re.search(r"is at (https?)://\S+:(\d+) .* \S+:(\d+) \(OTLP/gRPC", self.log)

        self.scheme, *found = eventually(ports).groups()
        self.http_port, self.grpc_port = map(int, found)

    def connect(self):
        """A server with TLS is trusted by the cert.pem in its folder."""
        if self.scheme == "http":
            return http.client.HTTPConnection("127.0.0.1", self.http_port, timeout=60)
        context = ssl.create_default_context(cafile=self._folder / "cert.pem")
        return http.client.HTTPSConnection("127.0.0.1", self.http_port, timeout=60, context=context)

    def request(self, method, path, body=None, headers=None):
        with closing(self.connect()) as connection:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return response.status, response.read()

    def export(self, body, path="/v1/traces"):
        status, reply = self.request("POST", path, body, {"Content-Type": "application/x-protobuf"})
        assert status == 200, reply

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def writer(self):
        def holds_the_lock(child):
            with suppress(psutil.Error):
                return any(file.path.endswith("writer.lock") for file in child.open_files())

        return eventually(lambda: next(filter(holds_the_lock, self.children()), None))

    @contextmanager
    def writer_stopped(self):
        """Freeze the writer, at a moment when it is not in a transaction that would keep others out of the inbox."""
        writer = self.writer()
        with closing(sqlite3.connect(self._folder / ".spanjudge" / "inbox.db", timeout=60)) as inbox:
            inbox.execute("BEGIN IMMEDIATE")
            writer.suspend()
            eventually(lambda: writer.status() == psutil.STATUS_STOPPED)
        try:
            yield
        finally:
            writer.resume()

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)

    def kill(self):
        """`kill -9` every process of the server."""
        if self.process and self.process.returncode is None:
            children = self.children()
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            eventually(lambda: all(map(is_gone, children)))
