"""The filter language: one SQL expression over `spans`."""

import functools

from spanjudge.storage.filters.filter import Filter, FilterError, json_text, quoted

__all__ = ["Filter", "FilterError", "json_text", "parse_filter", "quoted"]

MAX_CHARS = 100_000


@functools.lru_cache(maxsize=256)
def parse_filter(text: str | None) -> Filter:
    if text is None or not text.strip():
        return Filter()
    if len(text) > MAX_CHARS:
        raise FilterError(f"a filter may have at most {MAX_CHARS:,} characters")
    from spanjudge.storage.filters.compiler import compile_filter  # sqlglot costs 10 MB and 0.1 s

    return compile_filter(text)
