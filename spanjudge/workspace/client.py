"""Runs operations on a server. A call is sent again until it is answered, and takes effect once."""

import ssl
import tempfile
import time
import uuid
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import IO, Any, TypeVar

import httpx2 as httpx
from pydantic import ValidationError
from pydantic_core import PydanticSerializationError

from spanjudge.errors import SpanjudgeError, StorageUnavailable, UsageError
from spanjudge.workspace import protocol
from spanjudge.workspace.operations import Operation

CONNECT_S = 10
SILENCE_S = 600  # then the call is sent again, which joins it if it is still running
RETRY_FOR_S = 60  # long enough for a server to restart
RETRY_CONNECT_FOR_S = 1  # until the server has answered once, since the address may be wrong
MAX_PAUSE_S = 2
IN_MEMORY_BYTES = 256 << 20  # of a stream; a longer one waits in a temporary file

_PASSING = (408, 429, 502, 503, 504)  # statuses of a busy server, or of a proxy whose server is away

T = TypeVar("T")


class _Interrupted(Exception):
    """The network, a proxy or a busy server kept an answer from coming."""


class Client:
    """Safe to share between threads. It follows no redirect, so the token goes to this address alone."""

    def __init__(self, url: str, token: str | None) -> None:
        if token and not (token.isascii() and token.isprintable()):
            raise UsageError("the token must be printable ASCII; check SPANJUDGE_TOKEN")
        self._url, self._authorization = url, {"Authorization": f"Bearer {token}"} if token else {}
        self._http = httpx.Client(timeout=httpx.Timeout(SILENCE_S, connect=CONNECT_S))
        self._has_answered = False
        weakref.finalize(self, self._http.close)

    def call(self, operation: Operation, arguments: Mapping[str, Any]) -> Any:
        try:
            body = operation.request.model_construct(**arguments).model_dump_json(exclude_unset=True, warnings=False)
        except PydanticSerializationError as error:
            raise UsageError(f"an argument cannot be sent to a server: {error}") from None
        if not self._has_answered:
            self._retrying(self._check_server)
            self._has_answered = True
        return self._retrying(partial(self._post, operation, body, uuid.uuid4().hex))

    def _retrying(self, attempt: Callable[[], T]) -> T:
        first_failure, pause_s = None, 0.02
        while True:
            try:
                return attempt()
            except httpx.InvalidURL as error:
                raise UsageError(f"{self._url} is not an address: {error}") from None
            except (httpx.RequestError, EOFError, _Interrupted) as error:
                first_failure = first_failure or time.monotonic()
                patience_s = RETRY_FOR_S if self._has_answered else RETRY_CONNECT_FOR_S
                if time.monotonic() - first_failure >= patience_s:
                    raise StorageUnavailable(f"cannot reach {self._url}: {_cause(error)}") from None
            time.sleep(pause_s)
            pause_s = min(pause_s * 1.5, MAX_PAUSE_S)

    def _check_server(self) -> None:
        """Before the token is sent."""
        reply = self._http.get(f"{self._url}/healthz", timeout=CONNECT_S)
        if (theirs := reply.headers.get(protocol.VERSION_HEADER)) == protocol.VERSION:
            return
        if theirs or reply.text == "ok\n":
            older = (
                "the server" if (theirs or "0").zfill(9) < protocol.VERSION.zfill(9) else "spanjudge on this machine"
            )
            raise SpanjudgeError(f"{self._url} runs another version of spanjudge; upgrade {older}")
        if reply.status_code in _PASSING:
            raise _Interrupted(f"HTTP {reply.status_code}")
        if reply.is_redirect:
            raise SpanjudgeError(f"{self._url} redirects to {reply.headers.get('location')!r:.200}; use that address")
        raise SpanjudgeError(
            f"{self._url} is not a spanjudge server (/healthz gave HTTP {reply.status_code}); "
            "give the address of its UI, with no path to a page"
        )

    def _post(self, operation: Operation, body: str, key: str) -> Any:
        headers = {**self._authorization, "Content-Type": "application/json", protocol.KEY_HEADER: key}
        url = f"{self._url}{protocol.PREFIX}/{operation.name}"
        with self._http.stream("POST", url, content=body, headers=headers) as reply:
            if reply.status_code != 200:
                raise self._refusal(operation, reply)
            if operation.streams:
                return protocol.arrow_parts(_whole_stream(reply))
            try:
                return vars(operation.reply.model_validate_json(reply.read(), extra="ignore"))["data"]
            except ValidationError:
                raise SpanjudgeError(
                    f"cannot read the reply of {self._url}; use the same version of spanjudge"
                ) from None

    def _refusal(self, operation: Operation, reply: httpx.Response) -> Exception:
        if error := protocol.error_of(reply.read()):
            return _Interrupted(str(error)) if isinstance(error, StorageUnavailable) else error
        status, detail = reply.status_code, f"HTTP {reply.status_code}"
        with suppress(ValueError, KeyError, TypeError):
            detail = f"{reply.json()['detail']:.300}"
        if status == 401:
            lack = "does not accept the token" if self._authorization else "needs a token"
            return SpanjudgeError(f"{self._url} {lack}; set SPANJUDGE_TOKEN, or pass token= in Python")
        if status in (404, 405):
            return SpanjudgeError(
                f"{self._url} runs a version of spanjudge without {operation.name}; upgrade the server"
            )
        if status == 413:
            return UsageError(f"the request is too large for {self._url}; send less, or raise server.max_request_mib")
        if status in _PASSING:
            return _Interrupted(detail)
        return SpanjudgeError(f"{self._url} refused the request: {detail}")


def _whole_stream(reply: httpx.Response) -> IO[bytes]:
    """No row is handed on until the last has come, so a stream that is cut can be asked for again."""
    with ExitStack() as unless_whole:
        file = unless_whole.enter_context(tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES))
        for chunk in reply.iter_bytes():
            file.write(chunk)
        if error := protocol.stream_error(file):
            raise error
        unless_whole.pop_all()
        return file


def _cause(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({cause.verify_message}); SSL_CERT_FILE can name one to trust"
    if cause:
        return f"TLS failed ({cause}); if the server has none, write http://"
    if isinstance(error, httpx.RemoteProtocolError | httpx.ReadError):
        return f"the connection was closed ({error}); is this the server's HTTP port, with the right scheme?"
    return str(error) or type(error).__name__
