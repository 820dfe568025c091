"""OTLP over HTTP, as a bare ASGI application: a framework's routing would cost more than a small request does."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from typing import Any

from google.protobuf import json_format
from google.protobuf.empty_pb2 import Empty
from google.rpc import code_pb2, status_pb2

from spanjudge.collector import replies
from spanjudge.collector.compression import CONTENT_ENCODINGS, Inflater
from spanjudge.collector.intake import Intake
from spanjudge.collector.limits import BadRequest, TooLarge
from spanjudge.collector.otlp.messages import Message, Signal
from spanjudge.errors import StorageUnavailable
from spanjudge.storage.inbox import Encoding

Event = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]

PATHS: Mapping[str, Signal | None] = {
    "/v1/traces": "spans",
    "/v1/logs": "logs",
    "/v1/metrics": None,  # dropped, but SDKs send them to the same address and log each refusal
    "/api/public/otel/v1/traces": "spans",  # where Langfuse's SDKs send
}

_ENCODINGS: dict[bytes, Encoding] = {
    b"application/x-protobuf": "protobuf",
    b"application/protobuf": "protobuf",
    b"application/json": "json",
}


class _WrongMethod(BadRequest):
    pass


class _Unsupported(BadRequest):
    pass


class _Stalled(StorageUnavailable):
    pass


_STATUSES = {_WrongMethod: 405, _Stalled: 408, TooLarge: 413, _Unsupported: 415}
_HEADERS = {
    405: [(b"allow", b"POST")],
    408: [(b"connection", b"close")],
    503: [(b"retry-after", b"%d" % replies.RETRY_AFTER_S)],
}


class HttpReceiver:
    """Answers the HTTP requests whose path is in `PATHS`. It must be given no others."""

    PATHS = PATHS

    def __init__(self, intake: Intake) -> None:
        self._intake = intake

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        encoding = _encoding(headers)
        try:
            with self._intake.request() as hold:
                if scope["method"] != "POST":
                    raise _WrongMethod("OTLP requests are sent with POST")
                if encoding is None:
                    raise _Unsupported("the Content-Type must be application/x-protobuf or application/json")
                body = await self._read(headers, receive, hold)
                status, reply = 200, Empty()
                if signal := PATHS[scope["path"]]:
                    reply = replies.success(await self._intake.submit(body, signal, encoding))
        except BadRequest as error:
            status, reply = _STATUSES.get(type(error), 400), replies.failure(error)
        except StorageUnavailable as error:
            status, reply = _STATUSES.get(type(error), 503), replies.failure(error)
        except asyncio.CancelledError:  # uvicorn would answer 500, on which exporters drop their spans
            status, reply = 503, replies.failure(StorageUnavailable("the server is stopping; try again"))
        await _answer(send, status, reply, encoding)

    async def _read(self, headers: dict[bytes, bytes], receive: Receive, hold: Callable[[int], None]) -> bytes:
        compression = headers.get(b"content-encoding", b"").strip().lower()
        if compression not in (b"", b"identity", *CONTENT_ENCODINGS):
            raise _Unsupported("the Content-Encoding must be gzip, zstd, deflate or none")
        inflater = None if compression in (b"", b"identity") else Inflater(compression)
        self._intake.check_size(int(headers.get(b"content-length", 0)))
        pieces: list[bytes] = []
        received, more = 0, True
        try:
            async with asyncio.timeout(self._intake.upload_timeout_s):
                while more:
                    event = await receive()
                    if event["type"] == "http.disconnect":
                        raise _Stalled("the sender left before the end of its request")
                    chunk, more = event.get("body", b""), event.get("more_body", False)
                    received += len(chunk)
                    self._intake.check_size(received)
                    for piece in inflater.inflate(chunk) if inflater else (chunk,):
                        hold(len(piece))
                        pieces.append(piece)
        except TimeoutError:
            raise _Stalled(f"the request did not arrive within {self._intake.upload_timeout_s:g} seconds") from None
        if inflater and inflater.unfinished:
            raise BadRequest("the compressed body is cut short")
        return b"".join(pieces)


def denial(headers: dict[bytes, bytes], status: int, reason: str) -> tuple[bytes, bytes]:
    """The content type and body with which to answer 401 or 403 to a request with these headers."""
    code = code_pb2.UNAUTHENTICATED if status == 401 else code_pb2.PERMISSION_DENIED
    return _encoded(status_pb2.Status(code=code, message=reason), _encoding(headers))


def _encoding(headers: dict[bytes, bytes]) -> Encoding | None:
    return _ENCODINGS.get(headers.get(b"content-type", b"").partition(b";")[0].strip().lower())


def _encoded(reply: Message, encoding: Encoding | None) -> tuple[bytes, bytes]:
    if encoding == "protobuf":
        return b"application/x-protobuf", reply.SerializeToString()
    return b"application/json", json_format.MessageToJson(reply, indent=None).encode()


async def _answer(send: Send, status: int, reply: Message, encoding: Encoding | None) -> None:
    content_type, body = _encoded(reply, encoding)
    headers = [(b"content-type", content_type), (b"content-length", b"%d" % len(body)), *_HEADERS.get(status, ())]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
