"""The parameters of a list, the same for the pages and the API."""

from typing import Annotated, Literal

from fastapi import Query
from pydantic import BaseModel, Field

from spanjudge.storage.browse.annotations import Unit
from spanjudge.storage.browse.paging import Paging, Sort, Wanted
from spanjudge.storage.filters import Filter
from spanjudge.storage.sampling import Window
from spanjudge.storage.views import literal
from spanjudge.workspace import Workspace

MAX_LIMIT = 1_000
MAX_OFFSET = 1_000_000

Limit = Annotated[int, Query(ge=1, le=MAX_LIMIT)]
Offset = Annotated[int, Query(ge=0, le=MAX_OFFSET)]


class Selection(BaseModel):
    """Which spans. A trace or session is selected when any of its spans is."""

    project: str | None = None
    where: str | None = Field(default=None, description="A filter.", examples=["kind = 'LLM'"])
    search: str | None = Field(default=None, description="Words in a span or a person's label, an id, or a release.")
    since: str | None = Field(default=None, description="An age, or an ISO date or time.", examples=["24h"])
    until: str | None = Field(default=None, examples=["2040-01-31T09:00"])

    @property
    def window(self) -> Window:
        return Window.parse(self.since or None, self.until or None)

    @property
    def filter(self) -> Filter:
        """The spans of the project and the time, for totals."""
        in_project = Filter(f"project = {literal(self.project)}") if self.project else Filter()
        return in_project.narrowed(Filter(self.window.sql))

    def wanted(self, workspace: Workspace, unit: Unit = "span") -> Wanted:
        where = workspace.browse.filter(self.where, self.search)
        return workspace.browse.wanted(unit, where, self.project or None, self.window)


class Listing(Selection):
    sort: Sort = "time"
    order: Literal["asc", "desc"] = "desc"
    score: str | None = Field(default=None, description="The name of a result to give as `score`, or to sort by.")
    limit: int = Field(default=50, ge=1, le=MAX_LIMIT)
    cursor: str | None = Field(default=None, description="The `next_cursor` of the page before.")
    offset: int = Field(default=0, ge=0, le=MAX_OFFSET)

    @property
    def paging(self) -> Paging:
        return Paging(self.sort, self.order == "desc", self.limit, self.offset, self.cursor, self.score)


def next_offset(offset: int, limit: int, total: int) -> int | None:
    return offset + limit if offset + limit < total else None
