"""Lists of spans, traces and sessions, and single ones, for a server's pages and its API."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from spanjudge.errors import NotFound
from spanjudge.storage.browse import lists
from spanjudge.storage.browse.annotations import Unit, annotations, concerning, label_names, verdicts
from spanjudge.storage.browse.cutting import MAX_CHARS
from spanjudge.storage.browse.paging import FoundPage, Paging, Wanted, find_page
from spanjudge.storage.browse.search import search
from spanjudge.storage.filters import Filter, parse_filter
from spanjudge.storage.history import read_history
from spanjudge.storage.lookup import members
from spanjudge.storage.reader import Row
from spanjudge.storage.sampling import Window
from spanjudge.storage.within import Within
from spanjudge.text import normal_id
from spanjudge.workspace.operations import Service

MAX_ANNOTATIONS = 1_000

ROW_IDS = {"span": "seq", "trace": "trace_id", "session": "session_id"}

Verdicts = dict[int | str, list[Row]]


@dataclass(frozen=True)
class Page:
    rows: list[Row]
    found: FoundPage
    seqs: list[int]  # of every span behind the rows


@dataclass(frozen=True)
class Spans:
    """A trace's or a session's spans, with what narrows a query to them and to their annotations."""

    seqs: list[int]
    within: Within


class BrowseService(Service):
    def filter(self, where: str | None, words: str | None) -> Filter:
        """The spans that match a filter and a search."""
        found = parse_filter(where)
        return found.narrowed(search(self.workspace.reader, words)) if words else found

    def wanted(self, unit: Unit, where: Filter, project: str | None, window: Window) -> Wanted:
        bounds = {"since_ns": (window.since_us, 0), "until_ns": (window.until_us, 1)}
        given = {name: at_us * 1_000 - less for name, (at_us, less) in bounds.items() if at_us is not None}
        return Wanted(unit, where, project, **{name: max(min(ns, 2**63 - 1), -(2**63)) for name, ns in given.items()})

    def page(self, wanted: Wanted, paging: Paging, *, brief: bool) -> Page:
        """With `brief`, rows have only what a table shows. Otherwise a page of spans may end early."""
        reader = self.workspace.reader
        found = find_page(reader, wanted, paging)
        ids = [row["id"] for row in found.rows]
        if wanted.unit != "span":
            seqs = [seq for seq in members(reader, wanted.unit, ids) if seq <= found.start.last_span]
            read = lists.traces if wanted.unit == "trace" else lists.sessions
            rows = read(reader, seqs, text_chars=lists.PREVIEW_CHARS if brief else MAX_CHARS + 1)
        elif brief:
            rows, seqs = lists.spans(reader, ids, brief=True), ids
        else:
            rows, count = lists.cut_spans(reader, ids)
            found, seqs = found.first(count), ids[:count]
        by_id = {row[ROW_IDS[wanted.unit]]: row for row in rows}
        return Page([by_id[id] for id in ids if id in by_id], found, seqs)

    def around(self, unit: Unit, page: Page) -> Spans:
        """The spans on which the scores of a page's rows depend."""
        reader = self.workspace.reader
        seqs = members(reader, "trace", {row["trace_id"] for row in page.rows}) if unit == "span" else page.seqs
        return Spans(seqs, concerning(reader, seqs))

    def verdicts(self, spans: Spans, unit: Unit, names: Sequence[str] | None = None) -> Verdicts:
        return {} if names == [] else verdicts(self.workspace.reader, spans.within, unit, names or ())

    def seqs_of(self, unit: Literal["trace", "session"], id: str) -> list[int]:
        reader = self.workspace.reader
        if seqs := members(reader, unit, [normal_id(id)] if unit == "trace" else reader.stored_forms(id)):
            return seqs
        raise NotFound(f"no stored {unit} has the id {id!r:.80}; it may not have arrived yet, or it was deleted")

    def spans_of(self, unit: Literal["trace", "session"], id: str) -> Spans:
        seqs = self.seqs_of(unit, id)
        return Spans(seqs, concerning(self.workspace.reader, seqs))

    def span(self, trace_seqs: Sequence[int], span_id: str) -> Row:
        """One span, whole."""
        reader = self.workspace.reader
        if found := lists.spans(reader, lists.seqs_of_spans(reader, [normal_id(span_id)], trace_seqs)[:1]):
            return found[0]
        raise NotFound(f"the trace has no span {span_id!r:.80}")

    def traces(self, seqs: Sequence[int], text_chars: int = MAX_CHARS + 1) -> list[Row]:
        return lists.traces(self.workspace.reader, seqs, text_chars=text_chars)

    def trace_text(self, trace_id: str, side: Literal["input", "output"], chars: int) -> str:
        return lists.trace_text(self.workspace.reader, self.seqs_of("trace", trace_id), side, chars)

    def outline(self, seqs: Sequence[int]) -> list[Row]:
        return lists.outline(self.workspace.reader, seqs)

    def cut_spans(self, seqs: Sequence[int]) -> tuple[list[Row], int]:
        return lists.cut_spans(self.workspace.reader, seqs)

    def matching(self, spans: Spans, where: Filter) -> set[int]:
        return lists.matching(self.workspace.reader, where, spans.seqs, spans.within)

    def with_input(self, seqs: Sequence[int]) -> set[int]:
        return lists.with_input(self.workspace.reader, seqs)

    def failures(self, seqs: Sequence[int]) -> dict[str, Row]:
        return lists.failures(self.workspace.reader, seqs)

    def annotations(self, spans: Spans, span_id: str | None) -> list[Row]:
        """Those of the trace and the session, and of one span and its documents. With no span, of the session alone."""
        return annotations(self.workspace.reader, spans.within, span_id=span_id, limit=MAX_ANNOTATIONS)

    def result_names(self) -> list[str]:
        sql = "SELECT name FROM annotation_rows GROUP BY 1 ORDER BY count(*) DESC LIMIT 200"
        return self.workspace.total("names", lambda: sorted(self.workspace.reader.table(sql)["name"].to_pylist()))

    def label_names(self) -> dict[str, dict[str, list[str]]]:
        """For each scope, the names that people may want to label under, each with its usual labels."""
        names: dict[str, dict[str, list[str]]] = {}
        for row in label_names(self.workspace.reader):
            names.setdefault(row["scope"], {})[row["name"]] = sorted(row["labels"])
        for name, newest in read_history(self.workspace.store.folder.path).newest().items():
            own = names.setdefault(newest.scope, {})
            own[name] = list(newest.choices) or own.get(name, [])
        return names
