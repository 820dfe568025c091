"""Parses a filter, checks it against an allow-list, and only then turns it back into SQL."""

import logging
from dataclasses import dataclass, field, replace

import pyarrow as pa
import sqlglot
from sqlglot import exp

from spanjudge.errors import nearest
from spanjudge.storage.filters.filter import Filter, FilterError, alias, any_span_join, json_text
from spanjudge.storage.filters.rehearsal import is_json_column, rehearse, trace_columns
from spanjudge.storage.pseudonyms import any_form
from spanjudge.storage.views import JSON_COLUMNS, RESULT_FIELDS, SPAN_COLUMNS, joined_result

MAX_DEPTH = 200
MAX_RESULTS = 16
MAX_ANY_SPANS = 8
MAX_TERMS = 50_000

# Nothing here reads a file, a setting or another table, or makes a value much larger than its arguments.
_ALLOWED = (
    *(exp.And, exp.Or, exp.Not, exp.Paren, exp.Case, exp.If, exp.Coalesce, exp.Nullif, exp.Cast, exp.DataType),
    *(exp.EQ, exp.NEQ, exp.GT, exp.GTE, exp.LT, exp.LTE, exp.NullSafeEQ, exp.NullSafeNEQ, exp.Is, exp.In, exp.Between),
    *(exp.Add, exp.Sub, exp.Mul, exp.Div, exp.IntDiv, exp.Mod, exp.Neg, exp.Abs, exp.Round, exp.Floor, exp.Ceil),
    *(exp.Greatest, exp.Least, exp.Literal, exp.Boolean, exp.Null, exp.Column, exp.Identifier, exp.Var, exp.Array),
    *(exp.Like, exp.ILike, exp.Escape, exp.SimilarTo, exp.RegexpLike, exp.RegexpFullMatch, exp.RegexpExtract),
    *(exp.Lower, exp.Upper, exp.Length, exp.Trim, exp.Contains, exp.StartsWith, exp.EndsWith, exp.StrPosition),
    *(exp.Substring, exp.Left, exp.Right, exp.SplitPart, exp.MD5, exp.DPipe, exp.ArrayContains, exp.Bracket, exp.Dot),
    *(exp.Interval, exp.CurrentTimestamp, exp.CurrentDate, exp.Extract, exp.TimestampTrunc, exp.DateTrunc, exp.Date),
    *(exp.Year, exp.Month, exp.Day, exp.Hour, exp.Minute, exp.DayOfWeek, exp.AtTimeZone, exp.TimeToUnix),
    *(exp.JSONExtract, exp.JSONExtractScalar, exp.JSONPath, exp.JSONPathPart, exp.JSONType, exp.JSONKeys),
)
_ALLOWED_BY_NAME = {"now", "date_part", "prefix", "suffix", "json_array_length", "json_contains", "json_exists"}
_ALLOWED_BY_NAME |= {"json_valid", "any_span"}

_CASES = dict.fromkeys(("kind", "status"), str.upper) | dict.fromkeys(("trace_id", "span_id", "parent_id"), str.lower)
# Some releases of sqlglot count a list's members from 0 once they are parsed, and others leave the number as written.
_INDEX_SHIFT = 1 - int(sqlglot.parse_one("x[1]", dialect="duckdb").expressions[0].name)
_LIST_COLUMNS = JSON_COLUMNS - {"attributes", "resource", "otel"}
_MAY_BE_HASHED = "may_be_hashed"  # marks a value that may be a user or session id
_TOO_INVOLVED = "the filter is too involved: nest fewer calls, or shorten its lists"

logging.getLogger("sqlglot").addHandler(logging.NullHandler())  # its warnings quote filters, which may quote prompts


@dataclass
class _Reads:
    """What a condition reads beyond the columns of a span."""

    joined: Filter = field(default_factory=Filter)
    columns: dict[str, pa.DataType] = field(default_factory=dict)


def compile_filter(text: str) -> Filter:
    try:
        tree = _parse(text)
        _check_nodes(tree)
        if _terms(tree) > MAX_TERMS:
            raise FilterError(_TOO_INVOLVED)
        if sum(map(_is_any_span, tree.walk())) > MAX_ANY_SPANS:
            raise FilterError(f"a filter may use any_span at most {MAX_ANY_SPANS} times")
        compiled = _compile(tree)
        if len(compiled.results) > MAX_RESULTS:
            raise FilterError(f"a filter may read at most {MAX_RESULTS} annotations")
        return compiled
    except RecursionError:
        raise FilterError("the filter is nested too deeply") from None
    except (sqlglot.errors.SqlglotError, AttributeError, LookupError, TypeError) as error:
        # sqlglot accepts many calls with the wrong arguments, and fails in any of these ways once it uses them.
        raise FilterError("cannot read the filter: does a call have the wrong arguments?") from error


def _compile(tree: exp.Expr) -> Filter:
    texts = frozenset(node.name for node in tree.find_all(exp.Literal) if node.is_string)
    reads = _Reads()
    tree = tree.transform(_any_span, reads).transform(_with_lists).transform(_resolve, reads).transform(_lenient_cast)
    operands = [node.sql("duckdb", comments=False) for node in tree.walk() if _is_operand(node)]
    rehearse(tree.sql("duckdb", comments=False), operands, reads.columns)
    parts = tree.flatten() if isinstance(tree, exp.And) else [tree]
    return replace(reads.joined, sql=" AND ".join(map(_guarded, parts)), texts=texts, meaning=_meaning(tree))


def _is_operand(node: exp.Expr) -> bool:
    """Whether it stands where a condition must, and is not plainly one."""
    parent = node.parent
    needs_one = isinstance(parent, exp.Connector | exp.Not) or (
        isinstance(parent, exp.If)
        and node.arg_key == "this"
        and not (isinstance(parent.parent, exp.Case) and parent.parent.this)
    )
    return needs_one and not isinstance(node.unnest(), exp.Connector | exp.Not | exp.Predicate)


def _meaning(node: exp.Expr) -> str:
    """The condition without what does not matter: brackets, and the order of operands and of listed values."""
    node = node.unnest()
    if isinstance(node, exp.And | exp.Or):
        return f"{node.key}({', '.join(sorted(_members(node, type(node))))})"
    if isinstance(node, exp.Not):
        return f"not({_meaning(node.this)})"
    if isinstance(node, exp.In) and len(values := {_meaning(value) for value in node.expressions}) > 1:
        return f"in({_meaning(node.this)}, {', '.join(sorted(values))})"
    if isinstance(node, exp.EQ | exp.NEQ) or (isinstance(node, exp.In) and node.expressions):
        equal = f"eq({', '.join(sorted({*map(_meaning, node.iter_expressions())}))})"
        return f"not({equal})" if isinstance(node, exp.NEQ) else equal
    return node.sql("duckdb", comments=False)


def _members(node: exp.Expr, kind: type[exp.Expr]) -> set[str]:
    node = node.unnest()
    return _members(node.this, kind) | _members(node.expression, kind) if type(node) is kind else {_meaning(node)}


def _is_any_span(node: exp.Expr) -> bool:
    return isinstance(node, exp.Anonymous) and node.name.lower() == "any_span"


def _any_span(node: exp.Expr, reads: _Reads) -> exp.Expr:
    """`any_span(CONDITION)` holds for every span of a trace in which some span meets the condition."""
    if not _is_any_span(node):
        return node
    if len(node.expressions) != 1:
        raise FilterError("any_span takes one condition, as in any_span(kind = 'TOOL' AND status = 'ERROR')")
    inner = _compile(node.expressions[0].copy())
    column = alias("any", inner.meaning)
    join = any_span_join(column, inner)
    joined = Filter(results=inner.results, joins=(join,), any_spans=((column, inner),), reads_trace=True)
    reads.joined = reads.joined.beside(joined)
    reads.columns[column] = pa.bool_()
    return exp.Var(this=f"({column} IS NOT NULL)")


def _parse(text: str) -> exp.Expr:
    try:
        text.encode()
        # The parser backtracks, so each level of date(date(...)) doubles its work unless that is bounded.
        parsed = sqlglot.parse(f"SELECT {text}", dialect="duckdb", max_nodes=1_000 + 2 * len(text))
        trees = [tree for tree in parsed if tree is not None]
    except sqlglot.ParseError as error:
        if "Maximum number of AST nodes" in str(error):
            raise FilterError(_TOO_INVOLVED) from None
        near = error.errors[0]["highlight"] if error.errors else text
        raise FilterError(f"cannot read the filter near {near[:40]!r}; one looks like kind = 'LLM'") from None
    except (sqlglot.errors.SqlglotError, ValueError):
        raise FilterError("cannot read the filter: is a quote or a comment left open?") from None
    select = trees[0]
    given = [key for key, value in select.args.items() if value]
    if len(trees) > 1 or given != ["expressions"] or len(select.expressions) != 1:
        raise FilterError("a filter is one condition on a span, such as kind = 'LLM' AND duration_ms > 500")
    tree: exp.Expr = select.expressions[0]
    if isinstance(tree, exp.Alias):
        raise FilterError(f"cannot read the filter near {tree.alias[:40]!r}: is an AND or a comparison missing?")
    return tree.pop()


def _check_nodes(tree: exp.Expr) -> None:
    for node in tree.walk():
        if node.depth > MAX_DEPTH:
            raise FilterError(f"a filter may be at most {MAX_DEPTH} levels deep; write a long OR as IN (...)")
        if isinstance(node, exp.DataType) and node.args.get("values"):  # each value takes the whole of its size
            raise FilterError("a filter may not use an array type of fixed size")
        if isinstance(node, exp.Array) and node.find_ancestor(exp.Array):  # as text, each level doubles the escapes
            raise FilterError("a filter may not use a list within a list")
        if isinstance(node, _ALLOWED) or (isinstance(node, exp.Anonymous) and node.name.lower() in _ALLOWED_BY_NAME):
            _check_meaning(node)
            continue
        raise FilterError(f"a filter may not use {node.sql('duckdb')[:60]}")


def _terms(node: exp.Expr) -> int:
    """How large the node is to DuckDB, which copies some operands, so that nesting them multiplies."""
    sizes = [_terms(part) for part in node.iter_expressions()]
    if isinstance(node, exp.Case) and node.this:
        return sum(sizes) + sizes[0] * len(node.args["ifs"])
    if isinstance(node, exp.In):  # only a long list of literals is not turned into ORs
        is_set = len(sizes) > 8 and all(isinstance(value, exp.Literal) for value in node.expressions)
        return sum(sizes) + (0 if is_set else sizes[0] * len(sizes))
    return 1 + sum(sizes) * (2 if isinstance(node, exp.Nullif | exp.SplitPart | exp.Between) else 1)


def _check_meaning(node: exp.Expr) -> None:
    """Refuse valid SQL that would quietly match other spans than its writer meant."""
    if isinstance(node, exp.EQ | exp.NEQ) and isinstance(node.right, exp.Null):
        raise FilterError("nothing equals NULL: write IS NULL or IS NOT NULL")
    if isinstance(node, exp.GT | exp.GTE | exp.LT | exp.LTE) and _is_json_value(node.left, node.right):
        raise FilterError("two JSON values would be compared as text: cast both, as in attributes['used']::DOUBLE")
    case = (
        _CASES.get(node.name.lower()) if isinstance(node, exp.Column) and node.table.lower() in ("", "trace") else None
    )
    if case and isinstance(node.parent, exp.EQ | exp.NEQ | exp.In):
        for value in node.parent.iter_expressions():
            if value.is_string and value.name != case(value.name):
                raise FilterError(f"{node.name} is always in {case.__name__} case: write '{case(value.name)}'")


def _is_json_value(*nodes: exp.Expr) -> bool:
    paths = [_path(node.unnest()) or [] for node in nodes]
    return all(len(path) > 1 and str(path[0]).lower() in JSON_COLUMNS for path in map(_past_trace, paths))


def _past_trace(path: list[str | int]) -> list[str | int]:
    return path[1:] if path and str(path[0]).lower() == "trace" else path


def _with_lists(node: exp.Expr) -> exp.Expr:
    """Count a JSON list's members and look among them, where DuckDB would take the characters of its text."""
    if isinstance(node, exp.Length) and isinstance(node.this, exp.Column) and node.this.sql().lower() in _LIST_COLUMNS:
        return exp.Anonymous(this="json_array_length", expressions=[node.this])
    if isinstance(node, exp.In) and node.this.is_string and (field := node.args.get("field")) and _is_json_value(field):
        among = exp.ArrayContains(this=field.copy(), expression=node.this.copy())
        return exp.Coalesce(this=among, expressions=[node.copy()])  # a value that is no list is searched as text
    return node


def _resolve(node: exp.Expr, reads: _Reads) -> exp.Expr:
    """Turn a column, or a path into one, into what DuckDB should compute."""
    path = _path(node)
    if path is None:
        if isinstance(node, exp.Dot):  # DuckDB would read x.f() as a call of any function
            raise FilterError(f"a filter may not use {node.sql('duckdb')[:60]}")
        return node
    column, keys = str(path[0]).lower(), path[1:]
    if column == "annotations":
        return _result_column(keys, reads)
    if column == "trace":
        column, keys = _trace_column(keys, reads), keys[1:]
    elif column not in SPAN_COLUMNS:
        meant = nearest(column, SPAN_COLUMNS)
        hint = f"did you mean {meant}?" if meant else f"text goes in single quotes, as in '{path[0]}'"
        raise FilterError(f"spans have no column {path[0]}; {hint}")
    if not keys:
        value: exp.Expr = exp.column(column)
        value.meta[_MAY_BE_HASHED] = column.endswith(("user_id", "session_id"))
        return value
    if not is_json_column(column):
        raise FilterError(f"{column} is a plain value, with nothing inside it to pick")
    value = _typed(json_text(column, keys), node)
    value.meta[_MAY_BE_HASHED] = column.endswith(("attributes", "resource"))
    return value


def _path(node: exp.Expr) -> list[str | int] | None:
    """`a.b['c'][0]->>'d'` as [a, b, c, 0, d]."""
    keys: list[object]
    match node:
        case exp.Column():
            return [part.name for part in node.parts]
        case exp.Dot(expression=exp.Identifier(name=key)):
            keys = [key]
        case exp.Bracket(expressions=[key]) if key.is_string or key.is_int:
            keys = [key.to_py() if key.is_string else key.to_py() + _INDEX_SHIFT]
        case exp.JSONExtract(expression=exp.JSONPath()) | exp.JSONExtractScalar(expression=exp.JSONPath()):
            keys = [part.this for part in node.expression.expressions[1:]]
        case _:
            return None
    plain = [key for key in keys if isinstance(key, str | int)]
    start = _path(node.this.unnest())
    return [*start, *plain] if start and len(plain) == len(keys) else None


def _trace_column(keys: list[str | int], reads: _Reads) -> str:
    known, name = trace_columns(), str(keys[0]).lower() if keys else ""
    if name not in known:
        raise FilterError(f"write trace.COLUMN, where COLUMN is one of {', '.join(known)}")
    join = f" LEFT JOIN (SELECT trace_id, {name} AS trace_{name} FROM traces) USING (trace_id)"
    reads.joined = reads.joined.beside(Filter(joins=(join,), reads_trace=True))
    reads.columns[f"trace_{name}"] = known[name]
    return f"trace_{name}"


def _result_column(keys: list[str | int], reads: _Reads) -> exp.Expr:
    if len(keys) != 2 or keys[1] not in RESULT_FIELDS:
        raise FilterError(f"write annotations['NAME'].FIELD, where FIELD is one of {', '.join(RESULT_FIELDS)}")
    name, prefix = str(keys[0]), alias("result", str(keys[0]))
    reads.joined = reads.joined.beside(Filter(results=(name,), joins=(joined_result(name, prefix),)))
    reads.columns[f"{prefix}_{keys[1]}"] = {"score": pa.float64(), "current": pa.bool_()}.get(str(keys[1]), pa.string())
    return exp.column(f"{prefix}_{keys[1]}")


def _typed(text_sql: str, place: exp.Expr) -> exp.Expr:
    """A JSON value is text, unless the filter treats it as a number or a truth value."""
    while isinstance(place.parent, exp.Paren):
        place = place.parent
    parent, kind = place.parent, None
    if isinstance(parent, exp.ArrayContains) and place is parent.this:
        return exp.Var(this=f"try_cast(try_cast({text_sql} AS JSON) AS VARCHAR[])")
    if isinstance(parent, exp.Add | exp.Sub | exp.Mul | exp.Div | exp.Mod | exp.Neg | exp.Abs | exp.Round):
        kind = "DOUBLE"
    elif parent is None or isinstance(parent, exp.Connector | exp.Not) or _is_operand(place):
        kind = "BOOLEAN"
    elif isinstance(parent, exp.Predicate | exp.Coalesce):
        others = [other for other in parent.iter_expressions() if other is not place]
        if any(isinstance(other, exp.Boolean) for other in others):
            kind = "BOOLEAN"
        elif any(other.is_number for other in others):
            exact = any(other.is_int and abs(other.to_py()) >= 2**53 for other in others)
            kind = "HUGEINT" if exact else "DOUBLE"
    return exp.Var(this=f"try_cast({text_sql} AS {kind})" if kind else text_sql)  # a Var is written out as it is


def _lenient_cast(node: exp.Expr) -> exp.Expr:
    if type(node) is exp.Cast and not node.this.is_string:
        return exp.TryCast(this=node.this.transform(_lenient_cast), to=node.to)
    return node


def _guarded(part: exp.Expr) -> str:
    """A row that makes the condition fail does not match. Plain comparisons stay bare, so that they can skip files."""
    plain = all(isinstance(column.parent, exp.Predicate) for column in part.find_all(exp.Column))
    plain &= part.find(exp.Like, exp.ILike, exp.SimilarTo) is None
    plain &= all(var.arg_key == "unit" for var in part.find_all(exp.Var))
    return f"{'' if plain else 'try'}({part.transform(_with_pseudonyms).sql('duckdb', comments=False)})"


def _with_pseudonyms(node: exp.Expr) -> exp.Expr:
    """An id that is written plain also finds the pseudonym that redaction has stored in its place."""
    if isinstance(node, exp.In):
        value, ids = node.this.unnest(), [each.unnest() for each in node.expressions]
    elif isinstance(node, exp.EQ | exp.NEQ | exp.NullSafeEQ | exp.NullSafeNEQ):
        value, *ids = sorted(node.unnest_operands(), key=lambda side: side.is_string)
    else:
        return node
    if not value.meta.get(_MAY_BE_HASHED) or not any(id.is_string for id in ids):
        return node
    among: exp.Expr = value.isin(*(exp.Var(this=any_form(id.name)) if id.is_string else id for id in ids))
    if isinstance(node, exp.NullSafeEQ | exp.NullSafeNEQ):
        among = exp.Coalesce(this=among, expressions=[exp.false()])
    return exp.paren(exp.not_(among) if isinstance(node, exp.NEQ | exp.NullSafeNEQ) else among)
