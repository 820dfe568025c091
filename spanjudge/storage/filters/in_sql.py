"""Makes a path into attributes mean in free SQL what it means in a filter.

Left to DuckDB, `attributes['metadata'].tenant` is NULL without a word: keys are stored flat, or hold JSON as text.
"""

import re

from spanjudge.errors import UsageError
from spanjudge.storage.filters.filter import json_text

_TEXT = r"'(?:[^']|'')*'"
_NAME = r'"(?:[^"]|"")*"|[^\W\d]\w*'
_STEP = re.compile(rf"\[\s*(?P<index>{_TEXT}|-?\d+)\s*]|\.(?P<field>{_NAME})(?![\w(])|\s*->>?\s*(?P<arrow>{_TEXT}|\d+)")
_JSON_PATH_STEP = re.compile(r'\."([^"]*)"|\.([^.\["*]+)|\[(-?\d+)]')
_TOKEN = re.compile(
    rf"""(?P<column>(?:(?:{_NAME})\.)?(?:attributes|resource)\b)(?P<steps>(?:{_STEP.pattern})+)
         | (?P<result>annotations\s*\[\s*') | {_TEXT} | \$\$.*?\$\$ | (?P<comment>--[^\n]*|/\*.*?\*/) | {_NAME} | \S""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
_CLAUSES = {"select", "from", "where", "group", "order", "having", "qualify"}
_ENDS_A_COLUMN = re.compile(r"\s*(,|;|\)|from\b|$)", re.IGNORECASE)


def with_attribute_paths(sql: str) -> str:
    """The query, with each path of several keys into `attributes` or `resource` read as text."""
    clauses, previous = [""], ""  # the clause at each depth of brackets, and the last token

    def rewritten(token: re.Match[str]) -> str:
        nonlocal previous
        text, before = token[0], previous
        if token["comment"]:
            return text
        previous = text.lower()
        if token["result"]:
            raise UsageError(
                "annotations['NAME'] works only in a filter. In SQL, join the view of results: "
                "SELECT ... FROM traces JOIN results USING (trace_id) WHERE results.name = 'NAME'"
            )
        if text in "([{":
            clauses.append("")
        elif text in ")]}" and len(clauses) > 1:
            clauses.pop()
        elif previous in _CLAUSES:
            clauses[-1] = previous
        keys = _keys(token["steps"] or "")
        if sum(isinstance(key, str) for key in keys) < 2:
            return text
        whole_column = clauses[-1] == "select" and before in ("select", "distinct", ",")
        title = ' AS "{}"'.format(".".join(map(str, keys)).replace('"', '""'))
        value = json_text(token["column"].lower(), keys)
        return value + title if whole_column and _ENDS_A_COLUMN.match(sql, token.end()) else value

    return _TOKEN.sub(rewritten, sql) if re.search(r"(?i)attributes|resource|annotations\s*\[", sql) else sql


def _keys(steps: str) -> list[str | int]:
    """None at all for a path that picks several values, which is left to DuckDB."""
    keys: list[str | int] = []
    for step in _STEP.finditer(steps):
        written = step["index"] or step["field"] or step["arrow"]
        quote = written[0]
        if quote not in "'\"":
            keys.append(written if step["field"] else int(written))
        elif (key := written[1:-1].replace(quote * 2, quote)).startswith("$") and step["arrow"]:
            if _JSON_PATH_STEP.sub("", key) != "$":
                return []
            keys += [int(index) if index else quoted or bare for quoted, bare, index in _JSON_PATH_STEP.findall(key)]
        else:
            keys.append(key)
    return keys
