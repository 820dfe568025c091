"""Templates, and the links between pages."""

from contextvars import ContextVar
from pathlib import Path
from urllib.parse import quote, urlencode

import jinja2
from fastapi.responses import HTMLResponse

from spanjudge.storage.annotations import PICKED
from spanjudge.web.pages.formats import FILTERS, categorical
from spanjudge.web.pages.reading import below, reading
from spanjudge.web.workspace import FrontWorkspace

STATIC = Path(__file__).parents[1] / "static"

# The address changes with the files, so that no browser keeps those of an older release, nor a module that they import.
STATIC_URL = f"/static/{max(int(file.stat().st_mtime) for file in STATIC.rglob('*'))}"

# What the reader may do, or None on a server without tokens. The guard sets it for each request.
reader_rights: ContextVar[frozenset[str] | None] = ContextVar("reader_rights", default=None)


def url(*path: object, **query: object) -> str:
    """A link from the parts of its path, and those of the parameters that have a value."""
    given = urlencode({name: value for name, value in query.items() if value not in (None, "")})
    return "/" + "/".join(quote(str(part), safe="") for part in path) + (f"?{given}" if given else "")


def session_url(id: str, **query: object) -> str:
    """A browser would take the ids `.` and `..` for steps in the path."""
    return url("sessions", "", id=id, **query) if id in (".", "..") else url("sessions", id, **query)


def dataset_url(name: str, **query: object) -> str:
    return url("datasets", "", name=name, **query) if name in (".", "..") else url("datasets", name, **query)


def directions(workspace: FrontWorkspace) -> dict[str, str]:
    """Which way is better, for each evaluator that a monitor runs."""
    return {
        evaluator.name: evaluator.info.direction
        for evaluators in workspace.all_as_run().values()
        for evaluator in evaluators
    }


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("spanjudge.web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {function.__name__: function for function in (*FILTERS, reading, below)}
_templates.policies["json.dumps_kwargs"] = {}  # by default `tojson` sorts keys, and so a judge's labels
_templates.tests["categorical"] = categorical
_templates.globals |= {"url": url, "session_url": session_url, "dataset_url": dataset_url, "static": STATIC_URL}
_templates.globals["picked"] = PICKED


def render(template: str, *, status_code: int = 200, **values: object) -> HTMLResponse:
    return HTMLResponse(_templates.get_template(template).render(values, rights=reader_rights.get()), status_code)
