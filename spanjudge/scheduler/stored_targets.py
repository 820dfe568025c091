"""Every stored target that matches a filter, for a caller that evaluates them itself."""

import math
from collections.abc import Collection, Iterator, Sequence

from spanjudge.errors import UsageError, suggestion
from spanjudge.scheduler.monitor_evaluator import Key, unit_for
from spanjudge.scheduler.records import ALL_FIELDS
from spanjudge.scheduler.targets import Target, TooManySpans, load
from spanjudge.storage.annotations import Scope
from spanjudge.storage.filters import Filter
from spanjudge.storage.reader import Reader
from spanjudge.storage.sampling import per_target, target_column

UNITS_AT_ONCE = 2_000
SPANS_AT_ONCE = 10_000


def stored_targets(
    reader: Reader, scope: Scope, where: Filter, fields: Collection[str] | None = None, limit: int | None = None
) -> Iterator[list[Target]]:
    """In order of arrival, in parts of bounded size, of which there is at least one."""
    fields = ALL_FIELDS if fields is None else fields
    for name in set(fields) - ALL_FIELDS:
        raise UsageError(f"a record has no field {name!r:.80}{suggestion(name, ALL_FIELDS)}")
    if limit is not None and limit < 0:
        raise UsageError(f"limit must not be negative, and is {limit}")
    if len(reader.folders) > 1:
        raise UsageError("records are read from one folder at a time")
    unit = unit_for(scope, where, fields)
    matching = where.sql + (" AND documents IS NOT NULL" if scope == "document" else "")
    key, units = target_column(unit), per_target(unit, where.source, {}, matching=matching)
    keys = reader.table(f"SELECT {key} FROM ({units}) WHERE matches ORDER BY target_seq LIMIT ?", [limit])[key]

    def parts(some: Sequence[Key]) -> Iterator[list[Target]]:
        most = SPANS_AT_ONCE if len(some) > 1 else math.inf
        try:
            groups = load(reader, some, unit=unit, scope=scope, where=where, fields=fields, most_spans=most)
        except TooManySpans:
            yield from parts(some[: len(some) // 2])
            yield from parts(some[len(some) // 2 :])
        else:
            yield [target for group in groups for target in group.targets]

    if not len(keys):
        yield []
    count = 0
    for start in range(0, len(keys), UNITS_AT_ONCE):
        for targets in parts(keys[start : start + UNITS_AT_ONCE].to_pylist()):
            yield targets if limit is None else targets[: limit - count]
            if (count := count + len(targets)) >= (limit or math.inf):
                return
