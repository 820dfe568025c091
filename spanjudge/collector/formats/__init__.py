"""Other tools' exports, and our own. Each record becomes OTLP and annotations, and then goes the way of any request."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from spanjudge.collector.formats import jaeger, langfuse, lookalikes, own, phoenix
from spanjudge.collector.formats.batch import Batch
from spanjudge.collector.formats.cells import Record
from spanjudge.collector.limits import BadRequest

Reader = Callable[[Record, Batch], None]

# Under these keys an API's reply, or a download, holds its records.
_HOLDERS = ("data", "trace", "traces", "spans", "observations", "scores")


@lru_cache(maxsize=256)
def reader_for(keys: tuple[str, ...]) -> Reader | None:
    """What reads a record that has these keys."""
    found = (tool.reader_for(set(keys)) for tool in (own, phoenix, jaeger, langfuse))
    return next(filter(None, found), None)


def reader_of(record: Any) -> Reader | None:
    return reader_for(tuple(record)) if isinstance(record, dict) else None


def read(record: Any, batch: Batch) -> None:
    """Raises `BadRequest` for a record of no known shape, or with a bad value."""
    if (reader := reader_of(record)) is None:
        raise BadRequest(lookalikes.refusal(record if isinstance(record, dict) else None))
    try:
        reader(record, batch)
    except ValueError as error:
        raise BadRequest(str(error)) from error
    except LookupError as error:
        raise BadRequest(f"{error} is missing") from error
    except (TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise BadRequest(f"a value is of the wrong type ({error})") from error


def records_in(document: Any) -> list[Any]:
    """The records in a page of them, or else the document itself."""
    if not isinstance(document, dict) or reader_for(tuple(document)):
        return [document]
    held = [value for key in _HOLDERS if isinstance(value := document.get(key), list | dict)]
    if not held:
        return [document]
    return [record for value in held for record in (value if isinstance(value, list) else [value])]
