"""Pure functions that turn any instrumentation library's span, or GenAI log record, into our columns.

`libraries` says where each convention keeps each field, and `layout` finds those keys on a span. `messages`,
`payloads`, `tools`, `documents` and `usage` each read one kind of value in every provider's shape, and `empty`
tells an empty reply from a missing one. `reading` collects what a span states, and `normalise` derives the columns
from that. `claude_code`, `crewai`, `dspy`, `genkit` and `voice` have what a table of keys cannot say of those.
"""

from spanjudge.collector.conventions.fields import LogFields, SpanFields
from spanjudge.collector.conventions.normalise import normalise_log, normalise_span

__all__ = ["LogFields", "SpanFields", "normalise_log", "normalise_span"]
