"""The config's `server:` section. It is read once, when the server starts."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from spanjudge.collector.limits import MAX_REQUEST_BYTES
from spanjudge.yaml_files import Section

Right = Literal["ingest", "feedback", "read", "annotate", "experiment", "admin"]

_HOST = r"([a-z0-9_.-]+|\[[0-9a-f:.]+\])"


def _host(text: str) -> str:
    if not re.fullmatch(_HOST, text.lower()):
        raise ValueError(f"{text!r} is not a host name: write one like traces.example.com, with no scheme or port")
    return text.lower().strip("[]")


def _origin(text: str) -> str:
    """As a browser would send it."""
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(rf"https?://{_HOST}(:\d+)?", origin):
        raise ValueError(f"{text!r} is not an origin: write one like https://app.example.com, with no path or wildcard")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


class TlsSpec(Section):
    """PEM files, found from the config's folder."""

    cert: Path
    key: Path


class ServerSpec(Section):
    tokens: dict[Right, str] = Field(default_factory=dict)  # the names of environment variables, never the tokens
    hosts: list[Annotated[str, AfterValidator(_host)]] = Field(default_factory=list)
    cors_origins: list[Annotated[str, AfterValidator(_origin)]] = Field(default_factory=list)
    tls: TlsSpec | None = None
    query_timeout_s: float = Field(default=60, gt=0)  # for a client's SQL
    max_request_mib: int = Field(default=MAX_REQUEST_BYTES >> 20, ge=1, le=512)  # SQLite's largest value is 1 GB
