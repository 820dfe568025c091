"""A fake OpenAI-compatible judge on loopback, which a test can script.

    with JudgeServer() as server:
        server.script(error(429, retry_after=0.1), verdict("factual"))   # the next two replies
        server.respond = lambda request: "not JSON"                      # all later ones
        evaluator = HallucinationEvaluator(server.judge())

Unscripted, it answers as benchmarks/mock_judge.py does: it fills the requested schema with the first value of each
enum, or the last where the prompt holds the word WRONG. Embeddings count letters. A reply is a `Reply`, the text of a
completion, None for the unscripted answer, or a function from the `Request` to one of those. Each connection has its
own thread, so such a function may block.
"""

import json
import string
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from benchmarks.mock_judge import complete
from spanjudge.evaluators.judge.client import LLM


@dataclass
class Request:
    path: str
    headers: dict
    body: dict

    @property
    def prompt(self):
        return "\n".join(message["content"] for message in self.body["messages"])

    @property
    def is_test(self):
        """Whether it holds no record, and only asks if the judge works."""
        return self.prompt.endswith("Reply with the word OK.")

    @property
    def mode(self):
        return self.body.get("response_format", {"type": "text"})["type"]


@dataclass
class Reply:
    """`body` is JSON, or bytes to send as they are. `drip_s` is a pause after each byte."""

    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)
    drip_s: float = 0


def completion(content, *, finish_reason="stop", refusal=None, prompt_tokens=100, completion_tokens=20):
    message = {"role": "assistant", "content": content, "refusal": refusal}
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return Reply({"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}], "usage": usage})


def verdict(label, explanation="Because.", **options):
    return completion(json.dumps({"explanation": explanation, "label": label}), **options)


def long_verdict(label, tokens, *, reads=("max_tokens", "max_completion_tokens")):
    """A model that reasons for so many tokens, unless a bound under a name that it `reads` cuts it short."""

    def respond(request):
        bound = min([tokens, *(request.body[name] for name in reads if name in request.body)])
        if bound < tokens:
            return completion("", finish_reason="length", completion_tokens=bound)
        return verdict(label, completion_tokens=tokens)

    return respond


def error(status, message="Something failed.", *, retry_after=None, **fields):
    headers = {} if retry_after is None else {"Retry-After": str(retry_after)}
    return Reply({"error": {"message": message, **fields}}, status, headers)


class JudgeServer:
    def __init__(self, respond=None, *, port=0, tls=None):
        self.respond = respond
        self.requests = []
        self.peak_concurrency = self.gets = 0
        self.closing = threading.Event()
        self._scripted, self._active, self._lock = deque(), 0, threading.Lock()
        self._http = _Server(("127.0.0.1", port), _Handler)
        self._http.owner = self
        self.port = self._http.server_port
        if tls:
            self._http.socket = tls.wrap_socket(self._http.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}/v1"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._http.shutdown()
        self._http.server_close()

    @property
    def calls(self):
        return len(self.requests)

    def script(self, *replies):
        self._scripted.extend(replies)

    def judge(self, model="test-judge", **options):
        return LLM(model=model, base_url=self.url, **options)

    def answer(self, request):
        with self._lock:
            self.requests.append(request)
            reply = self._scripted.popleft() if self._scripted else self.respond
            self._active += 1
            self.peak_concurrency = max(self.peak_concurrency, self._active)
        try:
            reply = reply(request) if callable(reply) else reply
        finally:
            with self._lock:
                self._active -= 1
        if reply is None:
            return Reply(_embeddings(request.body) if request.path.endswith("embeddings") else complete(request.body))
        return completion(reply) if isinstance(reply, str) else reply


def _embeddings(body):
    vectors = [[text.lower().count(letter) for letter in string.ascii_lowercase] for text in body["input"]]
    data = [{"index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    return {"data": data, "usage": {"prompt_tokens": 10, "total_tokens": 10}}


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        self.server.owner.gets += 1
        self.send_error(404)

    def do_POST(self):
        owner, length = self.server.owner, int(self.headers["Content-Length"])
        content = self.rfile.read(length)
        if owner.closing.is_set() or len(content) < length:
            self.close_connection = True
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        reply = owner.answer(Request(self.path, headers, json.loads(content)))
        body = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        self.send_response(reply.status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(body), **reply.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if not reply.drip_s:
            self.wfile.write(body)
            return
        for byte in body:
            self.wfile.write(bytes([byte]))
            owner.closing.wait(reply.drip_s)

    def log_message(self, *_):
        pass
