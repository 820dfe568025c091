"""Says what a file that cannot be imported looks like, and what to do with it."""

from collections.abc import Iterable

READ = "`import` reads OTLP traces or logs, and the exports of spanjudge, Phoenix, Langfuse and Jaeger"

_AS_EXPORTED = "import the file that the tool exported"
_BY_START = {
    b"\xd0\xcf\x11\xe0": f"a spreadsheet; {_AS_EXPORTED}",
    b"\x28\xb5\x2f\xfd": "a zstd file; unpack it first",
    b"BZh9": "a bzip2 file; unpack it first",
    b"\xfd7zXZ": "an xz file; unpack it first",
    b"7z\xbc\xaf": "a 7z archive; unpack it first",
    b"SQLite format 3": "a SQLite database; export the spans from the tool that keeps it",
    b"ARROW1": "an Arrow file; save it as Parquet",
    b"%PDF": "a PDF document",
    b"\x89PNG": "a picture",
    b"\xff\xd8\xff": "a picture",
}
_DATASET = "a dataset of examples; `spanjudge dataset add` reads those"
_EVALUATIONS = "a file of evaluations; store it with `Store.log_evaluations`, after `Evaluations.load` if it was saved"
# The first of which a record has all the keys.
_BY_KEYS = {
    "resourceMetrics": "OTLP metrics, which are not stored",
    "traceId id localEndpoint": "Zipkin's JSON; the OpenTelemetry Collector can turn that into OTLP",
    "traceId id timestamp duration": "Zipkin's JSON; the OpenTelemetry Collector can turn that into OTLP",
    "run_type": "LangSmith's runs",
    "trace_id project_id start_time": "Phoenix's list of traces, which has no content; export its spans",
    "context resource start_time": "what an OpenTelemetry SDK prints to the console; use an OTLP exporter",
    "trace_id span_id kind": "spans whose columns were renamed or removed; import the file as it was exported",
    "context.trace_id name": "Phoenix's spans, with context.span_id or start_time renamed or removed",
    "countTraces": "Langfuse's sessions; export its traces or observations",
    **dict.fromkeys(("detail", "message error"), "an error that an API replied with; open it to see which"),
    "ph ts pid": "a Chrome trace",
    **{f"{id} {said}": _EVALUATIONS for said in ("score", "label") for id in ("span_id", "trace_id", "session_id")},
    **{f"context.{id} {said}": _EVALUATIONS for said in ("score", "label") for id in ("span_id", "trace_id")},
    **dict.fromkeys(("input", "question", "expected", "expected_output", "messages", "prompt", "examples"), _DATASET),
}


def by_start(head: bytes) -> str | None:
    """The refusal of a file that starts with these bytes, if they tell."""
    found = next((what for start, what in _BY_START.items() if head.startswith(start)), None)
    if head.startswith(b"PK\x03\x04"):
        is_sheet = any(mark in head for mark in (b"[Content_Types].xml", b"xl/", b"opendocument.spreadsheet"))
        found = f"a spreadsheet; {_AS_EXPORTED}" if is_sheet else "a zip archive; unpack it, and import its files"
    elif head[257:262] == b"ustar":
        found = "a tar archive; unpack it, and import its files"
    elif head.lstrip()[:1] == b"<" and b"\x12" not in head:
        found = "a web page or XML; if it was downloaded, check the address and the login"
    return found and f"this looks like {found}. {READ}"


def refusal(keys: Iterable[str] | None) -> str:
    """For a record with these keys or columns. None stands for text that has neither."""
    if keys is None:
        return f"this looks like plain text or bare values, with no names of fields or columns. {READ}"
    names = list(keys)
    known = {*names, *(name.lower() for name in names)}
    if found := next((what for needed, what in _BY_KEYS.items() if known.issuperset(needed.split())), None):
        return f"this looks like {found}. {READ}"
    return f"this has the fields {', '.join(map(repr, names[:8])):.300}, which no known export has. {READ}"
