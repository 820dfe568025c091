"""Checking values against JSON Schema. A `$ref` is never fetched."""

from collections.abc import Callable, Mapping
from typing import Any

from spanjudge.errors import UsageError
from spanjudge.evaluators.result import EvaluationError

MAX_PROBLEM_CHARS = 300


def schema_checker(schema: Mapping[str, Any]) -> Callable[[Any], str | None]:
    """A function that says what is wrong with a value, or None if it fits. A bad schema is a UsageError."""
    import jsonschema
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    if not isinstance(schema, Mapping):
        raise UsageError(f"a JSON Schema is a mapping, such as a pydantic model_json_schema(), not {schema!r:.80}")
    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    try:
        kind.check_schema(dict(schema))
    except jsonschema.SchemaError as error:
        raise UsageError(f"not a valid JSON Schema at {error.json_path}: {error.message}") from None
    validator = kind(schema, registry=Registry())

    def problem(value: Any) -> str | None:
        try:
            error = jsonschema.exceptions.best_match(validator.iter_errors(value))
        except Unresolvable as unresolvable:
            raise EvaluationError(f"the schema refers to {unresolvable.ref}, which is not inside it") from None
        return error and f"{error.json_path}: {error.message}"[:MAX_PROBLEM_CHARS]

    return problem
