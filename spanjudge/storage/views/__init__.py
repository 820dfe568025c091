"""The SQL views, each defined on those before it and on the stored rows: `span_rows`, `log_rows`, `annotation_rows`."""

from spanjudge.storage.views import results, spans
from spanjudge.storage.views.quoting import literal
from spanjudge.storage.views.results import (
    ANNOTATION_COLUMNS,
    GENERATION,
    RESULT_FIELDS,
    TARGET_KEY,
    joined_result,
    known_choices,
    known_versions,
    of_people,
    of_version,
    of_versions,
)
from spanjudge.storage.views.spans import (
    HAS_USAGE,
    JSON_COLUMNS,
    RELEASE_KEYS,
    SESSION_ID,
    SPAN_COLUMNS,
    TRACE_DURATION_NS,
    TRACE_START_NS,
    USAGE_COUNTS,
)

__all__ = [
    "ANNOTATION_COLUMNS",
    "GENERATION",
    "HAS_USAGE",
    "JSON_COLUMNS",
    "PUBLIC",
    "RELEASE_KEYS",
    "RESULT_FIELDS",
    "SESSION_ID",
    "SPAN_COLUMNS",
    "TARGET_KEY",
    "TRACE_DURATION_NS",
    "TRACE_START_NS",
    "USAGE_COUNTS",
    "definitions",
    "joined_result",
    "known_choices",
    "known_versions",
    "literal",
    "of_people",
    "of_version",
    "of_versions",
]

PUBLIC = ("spans", "traces", "annotations", "results", "retrievals")


def definitions(*, with_logs: bool) -> dict[str, str]:
    """Every view by name."""
    return spans.definitions(with_logs=with_logs) | results.DEFINITIONS
