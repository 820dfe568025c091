"""The SQL views, each defined on those before it and on the stored rows: `span_rows`, `log_rows`, `annotation_rows`."""

from spanjudge.storage.views import results, spans
from spanjudge.storage.views.quoting import literal
from spanjudge.storage.views.results import CURRENT_FIRST, RESULT_FIELDS, joined_results
from spanjudge.storage.views.spans import HAS_USAGE, JSON_COLUMNS, SPAN_COLUMNS, TRACE_DURATION_NS, USAGE_COUNTS

__all__ = [
    "CURRENT_FIRST",
    "HAS_USAGE",
    "JSON_COLUMNS",
    "PUBLIC",
    "RESULT_FIELDS",
    "SPAN_COLUMNS",
    "TRACE_DURATION_NS",
    "USAGE_COUNTS",
    "definitions",
    "joined_results",
    "literal",
]

PUBLIC = ("spans", "traces", "annotations", "retrievals")


def definitions(*, with_logs: bool) -> dict[str, str]:
    """Every view by name."""
    return spans.definitions(with_logs=with_logs) | results.DEFINITIONS
