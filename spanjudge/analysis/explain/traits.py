"""Reads everything about some traces that could explain a score, and nothing that merely repeats or names them."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec
import pyarrow as pa

from spanjudge.analysis.explain.conditions import Trait, TraitValues
from spanjudge.collector.conventions.content_keys import holds_content
from spanjudge.privacy.policy import read_policy
from spanjudge.storage.filters import quoted
from spanjudge.storage.lookup import members
from spanjudge.storage.parts import in_parts
from spanjudge.storage.reader import Reader, Row
from spanjudge.storage.within import Among

TRACES_AT_ONCE = 4_000
MAX_VALUE_CHARS = 120  # anything longer is prose
MAX_JSON_CHARS = 20_000
MAX_DEPTH = 5
MAX_ATTRIBUTES = 2_000

RELEASE = Trait("the release", "trace.release", of_trace=True)
_OF_TRACE = {
    "release": RELEASE,
    "status": Trait("the status", "trace.status", of_trace=True, is_effect=True),
    "user_id": Trait("the user", "trace.user_id", of_trace=True, is_personal=True),
    "project": Trait("the project", "trace.project", of_trace=True),
    "duration_ms": Trait("the latency in ms", "trace.duration_ms", of_trace=True, is_effect=True),
    "prompt_tokens": Trait("the number of prompt tokens", "trace.prompt_tokens", of_trace=True),
    "completion_tokens": Trait(
        "the number of completion tokens", "trace.completion_tokens", of_trace=True, is_effect=True
    ),
    "span_count": Trait("the number of spans", "trace.span_count", of_trace=True),
}
_SYSTEM = "input_messages[0].role = 'system' AND"
_OF_SPAN = {
    "model": Trait("the model", "model"),
    "provider": Trait("the provider", "provider"),
    "name": Trait("a span named", "name = {}", "present"),
    "failed": Trait("the span", "name = {} AND status = 'ERROR'", "failing"),
    "status_message": Trait("the error message", "status_message", is_personal=True),
    "documents": Trait("the number of documents", "length(documents)"),
    # A prompt that is filled in for each user still begins the same.
    "prompt_start": Trait(
        "the start of the system prompt", f"{_SYSTEM} left(input_messages[0].content, 60)", is_personal=True
    ),
    "prompt_hash": Trait("the MD5 of the system prompt", f"{_SYSTEM} left(md5(input_messages[0].content), 12)"),
}
_TOOL = Trait("the tool", "tool_name = {} OR list_contains(tool_calls->>'$[*].name', {})", "called")
_DOCUMENT = Trait("the document", "list_contains(documents->>'$[*].id', {})", "retrieved")

_SPANS = f"""
    SELECT trace_id, model, provider, name, CASE WHEN status = 'ERROR' THEN name END AS failed,
           CASE WHEN length(status_message) <= {MAX_VALUE_CHARS} THEN status_message END AS status_message,
           json_array_length(documents)::BIGINT AS documents, documents->>'$[*].id' AS document_ids,
           list_append(tool_calls->>'$[*].name', tool_name) AS tools,
           left(system_prompt, 60) AS prompt_start, left(md5(system_prompt), 12) AS prompt_hash,
           left(input, {MAX_VALUE_CHARS}) AS input, left(output, {MAX_VALUE_CHARS}) AS output,
           attributes::TEXT AS attributes, resource::TEXT AS resource,
           coalesce(otel->>'$.scope.name', '') AS scope_name
    FROM (SELECT *, CASE WHEN (input_messages->>'$[0].role') = 'system' THEN input_messages->>'$[0].content' END
                    AS system_prompt FROM spans)"""

_ONE_OFF_ID = re.compile(
    r"(?i)(session|conversation|thread|request|response|trace|span|run|message|call)[._-]?(uu)?id$"
)
_PERSONAL = re.compile(r"(?i)user|e-?mail|customer|phone|address|person")
# What a built-in check measures. That its failures have an error says nothing, while the span that failed does.
_MEASURED = {
    "no_tool_errors": re.compile(r"(?i)error(?!'$)|exception|status(?! = 'ERROR')"),
    "max_latency": re.compile(r"(?i)duration|latency"),
    "max_steps": re.compile("span_count"),
    "max_cost": re.compile("(?i)cost"),
}

Path = tuple[str, ...]  # a column and keys within it. A last key of "" stands for the members of a list.


def read_traits(reader: Reader, row_of_trace: Mapping[str, int], *, judged: str) -> dict[Trait, TraitValues]:
    """The values of these traces, under the row of each. `judged` names the result that is to be explained."""
    traits: dict[Trait, TraitValues] = defaultdict(TraitValues)
    attributes = _Attributes(in_columns={key for _, keys in read_policy(reader.folder).attributes for key in keys})
    trace_ids = list(row_of_trace)
    for start in range(0, len(trace_ids), TRACES_AT_ONCE):
        wanted = set(trace_ids[start : start + TRACES_AT_ONCE])
        seqs = sorted(set(members(reader, "trace", wanted)))

        def own(sql: str, spans: Among, wanted: set[str] = wanted) -> list[Row]:
            """Another folder may have given the same `seq` to a span of another trace."""
            return [row for row in reader.rows(sql, within={"spans": spans}) if row["trace_id"] in wanted]

        texts = {}
        shortened = f"left(input, {MAX_VALUE_CHARS}) AS input, left(output, {MAX_VALUE_CHARS}) AS output"
        for trace in own(f"SELECT trace_id, {', '.join(_OF_TRACE)}, {shortened} FROM traces", Among(seqs)):
            texts[trace["trace_id"]] = trace["input"], trace["output"]
            for column, trait in _OF_TRACE.items():
                traits[trait].add(row_of_trace[trace["trace_id"]], trace[column])
        of_span = [(column, traits[trait]) for column, trait in _OF_SPAN.items()]
        for span in (span for part in in_parts(reader, seqs) for span in own(_SPANS, Among(seqs[part]))):
            row = row_of_trace[span["trace_id"]]
            for column, values in of_span:
                values.add(row, span[column])
            for trait, listed in ((_TOOL, span["tools"]), (_DOCUMENT, span["document_ids"])):
                for value in listed or ():
                    traits[trait].add(row, value)
            attributes.read(row, span, {*texts[span["trace_id"]], span["input"], span["output"]})
    for trait, trace_id, value in _results(reader, trace_ids, judged):
        traits[trait].add(row_of_trace[trace_id], value)
    return {**traits, **attributes.traits()}


def restates(trait: Trait, built_in: str | None) -> bool:
    """Whether the trait is what the evaluator judged."""
    return built_in in _MEASURED and bool(_MEASURED[built_in].search(trait.sql))


class _Attributes:
    def __init__(self, *, in_columns: Collection[str]) -> None:
        self._in_columns = in_columns  # the user's own attributes
        self._values: dict[Path, TraitValues] = {}
        self._repeats: Counter[Path] = Counter()  # how often a value was the input or the output
        self._of_resource = functools.lru_cache(256)(lambda text: list(_flattened("resource", text)))
        self._last_resource: tuple[int, str] | None = None

    def read(self, row: int, span: Row, texts: Collection[str | None]) -> None:
        found = list(_flattened("attributes", span["attributes"], span["scope_name"], self._in_columns))
        if self._last_resource != (row, span["resource"]):
            self._last_resource = row, span["resource"]
            found += self._of_resource(span["resource"])
        for path, value in found:
            if (values := self._values.get(path)) is None:
                if len(self._values) >= MAX_ATTRIBUTES:
                    continue
                values = self._values[path] = TraitValues()
            values.rows.append(row)
            values.values.append(value)
            if value in texts:
                self._repeats[path] += 1

    def traits(self) -> dict[Trait, TraitValues]:
        return {
            _trait(path): values
            for path, values in self._values.items()
            if self._repeats[path] < len(values.rows) / 2 and not _ONE_OFF_ID.search(".".join(path))
        }


def _trait(path: Path) -> Trait:
    column, *keys = filter(None, path)
    sql, name = column + "".join(f"[{quoted(key)}]" for key in keys), ".".join(keys)
    is_personal = bool(_PERSONAL.search(name))
    if not path[-1]:
        return Trait("the value", f"{{}} IN {sql}", f"in {name}", well_known=False, is_personal=is_personal)
    return Trait(name, sql, well_known=False, is_personal=is_personal)


def _flattened(
    column: str, text: str, scope_name: str = "", skipped: Collection[str] = ()
) -> Iterator[tuple[Path, Any]]:
    for key, value in msgspec.json.decode(text).items():
        if not key or key in skipped or holds_content(key, scope_name):  # it has a column, or is what was judged
            continue
        if type(value) is str and value.startswith(("{", "[")) and len(value) <= MAX_JSON_CHARS:
            with suppress(msgspec.DecodeError, RecursionError):
                value = msgspec.json.decode(value)
        if type(value) in (dict, list):
            yield from _leaves((column, key), value)
        elif _is_plain(value):
            yield (column, key), value


def _leaves(path: Path, value: object) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, dict):
        for key, inner in value.items() if len(path) <= MAX_DEPTH else ():
            yield from _leaves((*path, key), inner)
    elif isinstance(value, list):
        yield from (((*path, ""), member) for member in value if type(member) is str and _is_plain(member))
    elif _is_plain(value):
        yield path, value


def _is_plain(value: Any) -> bool:
    return len(value) <= MAX_VALUE_CHARS if type(value) is str else value is not None


def _results(reader: Reader, trace_ids: list[str], judged: str) -> Iterator[tuple[Trait, str, object]]:
    """Topics and feedback. Other monitors' verdicts are left out: they judge the same text."""
    found = reader.rows(
        """SELECT DISTINCT trace_id, name, label, score, annotator = 'code' AND score IS NULL AS describes
           FROM chosen_results SEMI JOIN wanted USING (trace_id)
           WHERE status = 'ok' AND name <> ? AND (monitor IS NULL OR describes) AND scope IN ('trace', 'span')""",
        [judged],
        given={"wanted": pa.table({"trace_id": trace_ids})},
    )
    feedback = {row["name"] for row in found if not row["describes"]}
    for row in found:
        name, field = row["name"], "label" if row["label"] is not None else "score"
        sql = f"annotations[{quoted(name)}].{field}"
        yield (
            Trait(name, sql, is_result=True, is_symptom=name in feedback, is_personal=name not in feedback),
            row["trace_id"],
            row[field],
        )
