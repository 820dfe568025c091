"""A filter that is ready to run, and the SQL for a path into JSON."""

import hashlib
import itertools
from dataclasses import dataclass, replace

from spanjudge.errors import UsageError
from spanjudge.storage.schema import OWN_PROJECTS
from spanjudge.storage.views import literal


class FilterError(UsageError):
    """A filter that cannot be used, with what to change."""


@dataclass(frozen=True)
class Filter:
    """`SELECT ... FROM {source} WHERE {sql}` gives the matching spans. A row's data can never make it fail."""

    sql: str = "true"
    results: tuple[str, ...] = ()  # the annotations that it reads
    texts: frozenset[str] = frozenset()  # the strings written in it
    joins: tuple[str, ...] = ()  # each gives it columns, and keeps one row for each span
    any_spans: tuple[tuple[str, "Filter"], ...] = ()  # the column that stands for each `any_span`, and its condition
    reads_trace: bool = False  # whether a span's match depends on the rest of its trace
    meaning: str = "TRUE"  # the same for two spellings of one filter; never stored, as it may differ between releases

    @property
    def source(self) -> str:
        return "spans" + "".join(self.joins)

    @property
    def hashed_source(self) -> str:
        """With the column `trace_hash` too."""
        return f"hashed_{self.source}"

    def beside(self, other: "Filter") -> "Filter":
        """The same condition, with a `source` on which the other's can be computed too."""
        own = dict(self.any_spans)
        repeats = {any_span_join(*each) for each in other.any_spans if each[0] in own}  # they may be spelt otherwise
        return replace(
            self,
            results=tuple(dict.fromkeys(self.results + other.results)),
            joins=tuple(dict.fromkeys([*self.joins, *(join for join in other.joins if join not in repeats)])),
            any_spans=tuple((dict(other.any_spans) | own).items()),
            reads_trace=self.reads_trace or other.reads_trace,
        )

    def narrowed(self, other: "Filter") -> "Filter":
        """The spans that meet both."""
        return replace(self.beside(other), sql=f"{self.sql} AND {other.sql}")

    def without_own_projects(self) -> "Filter":
        """Also passes over our own traces, such as those of experiments, unless it names their project."""
        if any(text.startswith(OWN_PROJECTS) for text in self.texts):
            return self
        return replace(self, sql=f"{self.sql} AND NOT starts_with(project, '{OWN_PROJECTS}')")


def any_span_join(column: str, inner: Filter) -> str:
    traces = f"SELECT DISTINCT trace_id, true AS {column} FROM {inner.source} WHERE {inner.sql}"
    return f" LEFT JOIN ({traces}) USING (trace_id)"


def alias(kind: str, what: str) -> str:
    """A joined column is named by what it holds, so that two filters can share a source."""
    return f"{kind}_{hashlib.sha256(what.encode()).hexdigest()[:12]}"


def json_text(column: str, keys: list[str | int]) -> str:
    """The text at a path. In attributes, any start of the path may be one dotted key, whose value may be JSON text."""

    def extract(source: str, steps: list[str | int]) -> str:
        quoted = (
            f"[{s}]" if isinstance(s, int) else '."' + s.replace("\\", "\\\\").replace('"', '\\"') + '"' for s in steps
        )
        return f"json_extract_string({source}, {literal('$' + ''.join(quoted))})" if steps else source

    if not column.endswith(("attributes", "resource")) or len(keys) == 1:
        return extract(column, keys)
    if len(keys) > 16:
        raise FilterError("a path into attributes may have at most 16 steps")
    flat_keys = itertools.accumulate(map(str, keys), lambda start, key: f"{start}.{key}")
    options = [f"try({extract(extract(column, [flat]), keys[used:])})" for used, flat in enumerate(flat_keys, 1)]
    return f"coalesce({', '.join(reversed(options))})"


def quoted(text: str) -> str:
    """Text as a filter has it."""
    return "'" + text.replace("'", "''") + "'"
