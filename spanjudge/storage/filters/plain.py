"""The commonest filters, such as `project = 'shop' AND kind = 'LLM'`, which need neither the parser nor a rehearsal."""

import re

from spanjudge.storage.filters.filter import Filter

_TEST = r"(?:kind|status) = '[A-Z_]+'|(?:project|name|model|provider|tool_name) = '[\w .:/-]+'"
_PLAIN = re.compile(rf"(?:{_TEST})(?: AND (?:{_TEST})){{0,7}}", re.ASCII)


def plain_filter(text: str) -> Filter | None:
    """Just what `compile_filter` gives, or None if that is needed."""
    if not _PLAIN.fullmatch(text):
        return None
    tests = re.findall(r"(\w+) = '([^']+)'", text)
    meanings = ", ".join(sorted({f"eq('{value}', {column})" for column, value in tests}))
    return Filter(
        " AND ".join(f"({column} = '{value}')" for column, value in tests),
        texts=frozenset(value for _, value in tests),
        meaning=f"and({meanings})" if len(tests) > 1 else meanings,
    )
