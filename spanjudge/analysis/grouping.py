"""What a report can be split by, as SQL over the rows of `target_status`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from spanjudge.errors import UsageError
from spanjudge.scheduler.records import INSTANT, OF_LAST_CALL, TOTALS
from spanjudge.storage.annotations import Scope
from spanjudge.storage.browse.annotations import stored_names
from spanjudge.storage.filters import Filter, json_text
from spanjudge.storage.reader import Reader
from spanjudge.storage.views import JSON_COLUMNS, SPAN_COLUMNS, joined_result
from spanjudge.storage.views.spans import RELEASE, period_start_s

PERIODS = {"hour": "%Y-%m-%dT%H:00:00Z", "day": "%Y-%m-%d", "week": "%Y-%m-%d"}
NAMES = (*PERIODS, "release", *SPAN_COLUMNS)
MAX_VALUES, OTHERS = 6, "(all others)"

# A target starts with its first span that has a credible clock. `target_status` keeps the highest, hence the signs.
START_VALUES = {
    "sane_start": "CASE WHEN duration_ms IS NOT NULL THEN -start_ns END",
    "any_start": "CASE WHEN start_ns > 0 THEN -start_ns END",
}
START_NS = "-coalesce(sane_start, any_start)"

_TOP = {"trace": "parent_id IS NULL, -start_ns, end_ns", "session": "parent_id IS NULL, start_ns, end_ns"}
_ANNOTATION = re.compile(r"""annotations(?:\.(.+)|\[['"](.+)['"]])""", re.DOTALL)


@dataclass(frozen=True)
class Grouping:
    """`sql` gives a target's group from `START_VALUES`, the highest of each of `values` among its spans, and `join`."""

    sql: str = "NULL::TEXT"
    values: Mapping[str, str] = field(default_factory=dict)
    join: str = ""
    filter: Filter = field(default_factory=Filter)  # one whose `source` the values need


def start_values(scope: Scope) -> dict[str, str]:
    """A single span's start is the same either way, so its duration need not be read."""
    return START_VALUES if scope in _TOP else START_VALUES | {"sane_start": "NULL::BIGINT"}


def by_width(width_s: int) -> Grouping:
    """Buckets of start time, each named by its first second since 1970."""
    return Grouping(period_start_s(START_NS, width_s))


def in_full(reader: Reader, names: Sequence[str]) -> list[str]:
    """Each name, after `annotations.` if it is an annotation's and no column's or stored attribute's."""
    stored = stored_names(reader) if any(name.lower() not in NAMES for name in names) else []

    def is_annotation(name: str) -> bool:
        if name not in stored or name.lower() in NAMES:
            return False
        return not reader.rows(f"SELECT 1 FROM spans WHERE {_of_span(name)} IS NOT NULL LIMIT 1")

    return [f"annotations.{name}" if is_annotation(name) else name for name in names]


def by_names(names: Sequence[str], scope: Scope) -> Grouping:
    """With several names, a group is a JSON list of a value for each."""
    return combined([by_name(name, scope, f"grouped{n}") for n, name in enumerate(names)])


def combined(parts: Sequence[Grouping]) -> Grouping:
    if len(parts) < 2:
        return parts[0] if parts else Grouping()
    return Grouping(
        f"json_array({', '.join(part.sql for part in parts)})::TEXT",
        {alias: sql for part in parts for alias, sql in part.values.items()},
        " ".join(part.join for part in parts),
        reduce(Filter.beside, (part.filter for part in parts)),
    )


def by_category(name: str, scope: Scope, alias: str = "grouped") -> Grouping:
    """As `by_name`, for the lines of a chart over time."""
    if name.lower() in (*PERIODS, *TOTALS, "start_time"):
        raise UsageError(f"a chart cannot be split by {name}; choose something with few values, such as release")
    grouping = by_name(name, scope, alias)
    return replace(grouping, sql=f"({grouping.sql})::TEXT")


def commonest(value: str) -> str:
    """SQL that keeps the values which most of a query's rows have, and gives `OTHERS` for the rest."""
    return f"""CASE WHEN {value} IS NULL OR list_contains(approx_top_k({value}, {MAX_VALUES}) OVER (), {value})
                    THEN {value} ELSE '{OTHERS}' END"""


def by_name(name: str, scope: Scope, alias: str = "grouped") -> Grouping:
    """A period, `release`, a column, an attribute or an annotation. A trace or session has the value of its record."""
    column, start = name.lower(), f"make_timestamp(({START_NS}) // 1000)"
    if column in PERIODS:
        return Grouping(f"strftime(date_trunc('{column}', {start}), '{PERIODS[column]}')")
    if named := _ANNOTATION.fullmatch(name):
        value, result = f"coalesce({alias}_label, {alias}_score::TEXT)", named[1] or named[2]
        joined = Filter(results=(result,), joins=(joined_result(result, alias),))
    elif column == "release" and scope in _TOP:  # it is needed of every span, and not only of those in the sample
        value = f"{alias}_release"
        joined = Filter(joins=(f" JOIN (SELECT seq, release AS {value} FROM released_spans) USING (seq)",))
    else:
        value, joined = _of_span(name), Filter()
    if scope not in _TOP:
        return Grouping(alias, {alias: value}, filter=joined)
    if column == "start_time":
        return Grouping(f"strftime({start}, '{INSTANT}')")
    if column in TOTALS:
        key = f"{scope}_id"
        return Grouping(
            alias, join=f"JOIN (SELECT {key}, sum({column}) AS {alias} FROM traces GROUP BY 1) USING ({key})"
        )
    return Grouping(f"{alias}.value", {alias: ranked_value(column, value, scope)}, filter=joined)


def ranked_value(column: str, value: str, scope: Scope) -> str:
    """SQL for a span's `value` with its rank. The highest in a trace or session has the value of its record."""
    given, rank = f"{value} IS NOT NULL", _TOP[scope]
    if column in OF_LAST_CALL:
        given, rank = "kind = 'LLM'", "dropped_attributes = 0, end_ns, start_ns"
    elif column == "status":
        rank = f"status = 'ERROR', {rank}"
    return f"CASE WHEN {given} THEN {{rank: ({rank}), value: {value}}} END"


def _of_span(name: str) -> str:
    column = name.lower()
    if column in ("start_time", "end_time", "received_at"):
        return f"strftime({column} AT TIME ZONE 'UTC', '{INSTANT}')"
    if column in SPAN_COLUMNS:
        return f"{column}::TEXT" if column in JSON_COLUMNS else column
    if column == "release":
        return RELEASE
    sources, key = ["attributes", "resource"], name
    if named := re.fullmatch(r"""(attributes|resource)(?:\.(.+)|\[['"](.+)['"]])""", name):
        sources, key = [named[1]], named[2] or named[3]
    if not all(key.split(".")):
        raise UsageError(f"{name!r} is not the name of a column or an attribute")
    # Only the last three steps may lead into a value, as `metadata.tenant` does.
    return f"coalesce({', '.join(json_text(source, [*key.rsplit('.', 3)]) for source in sources)})"
