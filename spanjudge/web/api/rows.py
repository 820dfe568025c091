"""The types of the API's rows. Those of the views are read from the views themselves, so they cannot drift."""

from functools import cache
from typing import Any, Generic, TypeVar

import pyarrow as pa
from fastapi import FastAPI
from pydantic import BaseModel, Field

from spanjudge.storage.browse.totals import PROJECTS
from spanjudge.storage.plain_values import is_json
from spanjudge.storage.reader import Reader

T = TypeVar("T")


class Rows(BaseModel, Generic[T]):
    data: list[T]


class RowPage(Rows[T], Generic[T]):
    next_offset: int | None = Field(description="The `offset` of the next page, if there is one.")


class Listed(RowPage[T], Generic[T]):
    next_cursor: str | None = Field(description="The `cursor` of the next page, which no new span can shift.")


class SpanRow(BaseModel):
    """A row of the `spans` view."""

    cut: list[str] = Field(default=[], description="The columns whose long texts were cut.")


class TraceRow(SpanRow):
    """A row of the `traces` view."""


class AnnotationRow(BaseModel):
    """A row of the `annotations` view."""


class ResultRow(BaseModel):
    """A row of the `results` view."""


class ProjectRow(BaseModel):
    """A project with its counts."""


def describe_rows(site: FastAPI, reader: Reader) -> None:
    """Give the row types their columns, when the OpenAPI document is first asked for."""
    views = {SpanRow: "spans", TraceRow: "traces", AnnotationRow: "annotations", ResultRow: "results"}
    queries = {model: f"FROM {view}" for model, view in views.items()} | {ProjectRow: PROJECTS}

    @cache
    def openapi() -> dict[str, Any]:
        document = FastAPI.openapi(site)
        for model, sql in queries.items():
            schema = document["components"]["schemas"][model.__name__]
            columns = {field.name: _json_schema(field) for field in reader.table(f"FROM ({sql}) LIMIT 0").schema}
            schema["properties"] = columns | schema.get("properties", {})
        return document

    site.openapi = openapi  # type: ignore[method-assign]


def _json_schema(field: pa.Field) -> dict[str, Any]:
    kind = field.type
    if is_json(field):
        return {"description": "Any JSON value."}
    if pa.types.is_timestamp(kind):
        return {"type": ["string", "null"], "format": "date-time"}
    tests = {
        "integer": pa.types.is_integer(kind) or (pa.types.is_decimal(kind) and not kind.scale),
        "number": pa.types.is_floating(kind) or pa.types.is_decimal(kind),
        "boolean": pa.types.is_boolean(kind),
        "array": pa.types.is_list(kind),
        "object": pa.types.is_struct(kind),
    }
    return {"type": [next((name for name, holds in tests.items() if holds), "string"), "null"]}
