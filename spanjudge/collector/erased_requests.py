"""Takes erased traces out of the requests that were set aside."""

import base64
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, cast

from spanjudge.collector.limits import BadRequest
from spanjudge.collector.otlp import messages as otlp
from spanjudge.storage import layout
from spanjudge.storage.durable import write_durably
from spanjudge.storage.folder import Folder


def erase_from_set_aside(folder: Folder, trace_ids: Collection[str]) -> None:
    """A request keeps its other traces. One that cannot be taken apart goes whole if it names an erased trace."""
    for draft in folder.path.glob(f"{layout.SET_ASIDE}/.*"):
        draft.unlink()
    for path in layout.set_aside(folder.path):
        body = path.read_bytes()
        if _names_any(body, trace_ids):
            try:
                write_durably(path, _without(path, body, trace_ids))
            except (BadRequest, ValueError, RecursionError):
                path.unlink()


def _names_any(body: bytes, trace_ids: Collection[str]) -> bool:
    lower = body.lower()
    return any(
        id.encode() in lower or (sent := bytes.fromhex(id)) in body or base64.b64encode(sent) in body
        for id in trace_ids
    )


def _without(path: Path, body: bytes, trace_ids: Collection[str]) -> bytes:
    def is_erased(sent: object) -> bool:
        return isinstance(sent, str | bytes) and otlp.hex_id(sent, otlp.TRACE_ID_BYTES) in trace_ids

    def emptied(message: dict[str, Any]) -> dict[str, Any]:
        return {} if is_erased(message.get("traceId", message.get("trace_id"))) else message

    if path.suffix == ".json":
        return json.dumps(json.loads(body, object_hook=emptied)).encode()
    if path.suffix != ".protobuf":
        raise ValueError("not a request")
    signal = cast(otlp.Signal, path.name.partition("-")[0])
    request = otlp.decode(body, signal, "protobuf")
    if signal == "spans":
        lists = [scope.spans for resource in request.resource_spans for scope in resource.scope_spans]
    else:
        lists = [scope.log_records for resource in request.resource_logs for scope in resource.scope_logs]
    for records in lists:
        for index in reversed(range(len(records))):
            if is_erased(records[index].trace_id):
                del records[index]
    return bytes(request.SerializeToString())
