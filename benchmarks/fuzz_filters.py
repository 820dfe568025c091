"""Fuzzes filters: a text is refused with a `FilterError`, or it runs over stored spans without failing.

    pip install atheris
    python -m benchmarks.fuzz_filters -max_total_time=180

Each byte of an input picks a piece of SQL, since random bytes would seldom get past the tokeniser.
"""

import re
import sys

import atheris

with atheris.instrument_imports(include=["spanjudge.storage.filters", "sqlglot.parser"]):
    import spanjudge.storage.filters.compiler  # noqa: F401 (else it loads later, and is not instrumented)
    from spanjudge.storage.filters import FilterError, parse_filter

from benchmarks.harness import scratch
from spanjudge.storage.reader import Reader
from tests.otlp import span

PIECES = re.split(
    r"\s*\|\s*",
    r"""kind | name | output | duration_ms | start_time | prompt_tokens | cost_usd | attributes | input_messages
    | events | attributes['k'] | attributes.a.b | resource->>'$.x' | documents[0] | annotations['e'].score
    | annotations | 'LLM' | '' | '%a_' | '(' | '$' | '$..[*]' | '2026-01-01' | '{"a":1}' | '1 day' | 'UTC' | '\'
    | 'é' | e'\0' | "x" | 0 | 1 | -1 | 1.5 | 1e400 | 9223372036854775807 | 0x1f | 1_0 | NULL | true | now()
    | current_date | [] | [1] | {} | = | <> | < | >= | + | - | * | / | // | % | -> | ->> | :: | . | , | ( | ) | [
    | ] | : | ; | ? | $1 | ~ | @ | -- | /* | AND | OR | NOT | IS | IS NULL | IN | IN ( | BETWEEN | LIKE | ILIKE
    | ESCAPE | SIMILAR TO | IS DISTINCT FROM | AS | CASE | WHEN | THEN | ELSE | END | INTERVAL | DAY
    | AT TIME ZONE | FROM | SELECT | = 1 | = 'a' | > 0 | ) > 0 | ) = 'a' | INT | TEXT | JSON | DATE | BOOLEAN
    | DECIMAL(3,1) | INT[] | ::INT | ::TEXT | ::JSON | ::TIMESTAMP | ::BOOLEAN | cast( | try_cast( | coalesce(
    | nullif( | if( | abs( | round( | floor( | greatest( | lower( | length( | trim( | contains( | starts_with(
    | strpos( | substring( | left( | split_part( | list_contains( | regexp_matches( | regexp_extract( | extract(
    | date_trunc( | date_part( | date( | year( | epoch( | json_extract( | json_type( | json_keys(
    | json_array_length( | json_contains( | json_exists( | json_valid( | prefix(""",
)
PIECES.append("||")


def try_filter(data: bytes, reader: Reader) -> None:
    text = " ".join(PIECES[byte % len(PIECES)] for byte in data)
    # A fragment is seldom a whole condition; as an operand, far more of them are.
    for candidate in (text, f"({text}) IS NULL", f"{text}) IS NULL", data.decode(errors="surrogateescape")):
        try:
            try_text(candidate, reader)
        except Exception as error:
            raise AssertionError(f"the filter {candidate!r} failed") from error


def try_text(text: str, reader: Reader) -> None:
    try:
        where = parse_filter(text)
    except FilterError as error:
        str(error).encode()  # it has to fit into a reply
        return
    reader.table(f"SELECT count(*) FROM {where.source} WHERE {where.sql}", timeout_s=10)


if __name__ == "__main__":
    with scratch() as project:
        project.send(
            span(output="(", attributes={"k": "not a number", "a.b": 2**63 - 1, "llm.token_count.prompt": 2**62}),
            span("", kind=None, output="", documents=["é\0"], attributes={"k": {"a": [1]}, "a": '{"b": '}),
        )
        atheris.Setup(sys.argv, lambda data: try_filter(data, project.store.reader))
        atheris.Fuzz()
