"""Which attributes hold messages, documents, tool calls or usage, as opposed to settings and labels."""

import re
from functools import lru_cache

from spanjudge.collector.conventions.libraries import CONVENTIONS, scoped, sources_of
from spanjudge.prices import SHARES
from spanjudge.storage.attribute_index import family

_FIELDS = (
    *("system", "input", "output", "input_messages", "output_messages", "history", "listed_events", "request"),
    *("response", "tool_calls", "available_tools", "documents", "usage", "cost_usd", "prompt_tokens"),
    *("completion_tokens", "cached_tokens", "cache_write_tokens", "total_tokens", "reasoning_tokens", *SHARES),
)
_SETTINGS = frozenset({"llm.invocation_parameters"})  # read for its tools, but it has the temperature too
# Content that no column takes, or that only an amendment reads.
_UNLISTED = re.compile(
    r"""llm\.(token_count|cost)\. | (gen_ai|ai|llm)\.usage\. | openinference\.span\.kind | reranker\.input_documents
    | tool\.(parameters|json_schema) | gen_ai\.tool\.call\. | mlflow\.chat\. | ai\.prompt\. | langfuse\.\w+\.(in|out)put
    | mastra\.\w+\.(in|out)put | (crew|flow)_inputs | crew_tasks | formatted_description | lk\.\w+_metrics
    | response\.thinking_output""",
    re.VERBOSE,
)


@lru_cache(maxsize=4_096)
def holds_content(key: str, scope_name: str) -> bool:
    return _UNLISTED.match(key) is not None or family(key) in _listed(scope_name)


@lru_cache(maxsize=256)
def _listed(scope_name: str) -> frozenset[str]:
    tables = [*(keys for _, keys in CONVENTIONS), library.keys if (library := scoped(scope_name)) else {}]
    return frozenset(source.key for _, source in sources_of(tables, _FIELDS)) - _SETTINGS
