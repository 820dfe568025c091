"""Monitors made in the UI or through the API. They are kept in the data folder, and hold no code, address or key."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, JsonValue, TypeAdapter, ValidationError, field_validator
from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import walk_tree

from spanjudge.errors import SpanjudgeError
from spanjudge.evaluators.spec import EvaluatorSpec
from spanjudge.scheduler.spec import MonitorSpec, Rate, Where
from spanjudge.storage import layout
from spanjudge.storage.annotations import Scope
from spanjudge.storage.durable import write_durably

MAX_SAVED = 200
MAX_EVALUATOR_CHARS = 100_000

# These name code, a file or a model to load, or take up the server's processes.
FILE_ONLY_KEYS = frozenset({"python", "metric", "model", "workers", "timeout"})


class SavedMonitor(BaseModel):
    """One evaluator, and the monitor of the same name that runs it."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    name: str = Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,63}$")
    evaluator: dict[str, JsonValue] = Field(
        description="As under `evaluators:` in the config: a built-in, or `messages` and `choices`.",
        examples=[{"use": "contains_keyword", "keyword": "refund"}],
    )
    scope: Scope = "span"
    where: Where = None
    sample: Rate = 1
    live: bool = Field(default=False, description="Whether it runs on new spans. If not, only backfills run it.")

    @field_validator("evaluator")
    @classmethod
    def _loads_nothing(cls, evaluator: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if refused := FILE_ONLY_KEYS & evaluator.keys():
            raise ValueError(f"`{min(refused)}` can only be set in the config file")
        if len(repr(evaluator)) > MAX_EVALUATOR_CHARS:
            raise ValueError(f"an evaluator may have at most {MAX_EVALUATOR_CHARS:,} characters")
        EvaluatorSpec.model_validate(evaluator)
        return evaluator

    @field_validator("where")
    @classmethod
    def _none_if_blank(cls, where: str | None) -> str | None:
        return (where or "").strip() or None

    @property
    def evaluator_spec(self) -> EvaluatorSpec:
        return EvaluatorSpec.model_validate(self.evaluator)

    @property
    def monitor_spec(self) -> MonitorSpec:
        return MonitorSpec(scope=self.scope, where=self.where, sample=self.sample, evaluators=[self.name])


_ALL = TypeAdapter(list[SavedMonitor])


def read_saved(data: Path) -> list[SavedMonitor]:
    path = data.expanduser() / layout.SAVED_MONITORS
    try:
        return _ALL.validate_json(path.read_bytes()) if path.is_file() else []
    except ValidationError as invalid:
        raise SpanjudgeError(f"{path} is damaged: {invalid.errors()[0]['msg']}. Mend or remove it") from None


def write_saved(data: Path, monitors: Iterable[SavedMonitor]) -> None:
    """Replace them all at once. Only the folder's server does."""
    write_durably(data / layout.SAVED_MONITORS, _ALL.dump_json(list(monitors), indent=2))


def as_yaml(name: str, monitor: MonitorSpec, evaluators: dict[str, EvaluatorSpec]) -> str:
    """A monitor as the config file would have it."""
    sections: dict[str, Any] = {
        "evaluators": {key: spec.model_dump(exclude_defaults=True) for key, spec in evaluators.items()},
        "monitors": {name: monitor.model_dump(exclude_defaults=True)},
    }
    walk_tree(sections)  # prompts as blocks of lines
    yaml, text = YAML(), io.StringIO()
    yaml.width = 1_000
    yaml.indent(sequence=4, offset=2)
    yaml.dump(sections, text)
    return text.getvalue()
