"""Monitors made in the UI or through the API. They are kept in the data folder, and hold no code, address or key."""

import io
import re
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)
from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import walk_tree

from spanjudge.errors import Conflict, SpanjudgeError
from spanjudge.evaluators.spec import EvaluatorSpec
from spanjudge.scheduler.spec import MAX_RULES, MonitorSpec, Rate, Rule, Where
from spanjudge.storage import layout
from spanjudge.storage.annotations import Scope
from spanjudge.storage.durable import write_durably
from spanjudge.yaml_files import validated

MAX_SAVED = 200
MAX_ALERTS = 10
MAX_EVALUATOR_CHARS = 100_000

# These name code, a file or a model to load, or take up the server's processes.
FILE_ONLY_KEYS = frozenset({"python", "metric", "model", "workers", "timeout"})


_NAME = r"^[A-Za-z][A-Za-z0-9_-]{0,63}$"


class SavedMonitor(BaseModel):
    """One evaluator, and the monitor of the same name that runs it."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    name: str = Field(json_schema_extra={"pattern": _NAME})
    evaluator: dict[str, JsonValue] = Field(
        description="As under `evaluators:` in the config: a built-in, or `messages` and `choices`.",
        examples=[{"use": "contains_keyword", "keyword": "refund"}],
    )
    scope: Scope = "span"
    where: Where = None
    sample: Rate = 1
    live: bool = Field(default=False, description="Whether it runs on new spans. If not, only backfills run it.")
    oversample: list[Rule] = Field(default=[], max_length=MAX_RULES)
    adaptive: bool = False
    alerts: list[dict[str, JsonValue]] = Field(
        default=[],
        max_length=MAX_ALERTS,
        description="Each has one rule, as under `alerts:` in the config, and as `webhook` a key of its `webhooks:`.",
        examples=[[{"threshold": 0.8, "webhook": "team"}]],
    )
    revision: str | None = Field(
        default=None, max_length=32, description="The server sets it. To replace a monitor, send the one that you read."
    )

    @field_validator("name")
    @classmethod
    def _plain(cls, name: str) -> str:
        if not re.fullmatch(_NAME, name):
            raise ValueError("use up to 64 letters, digits, _ and -, starting with a letter")
        return name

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

    @model_validator(mode="after")
    def _samples_fairly(self) -> Self:
        _ = self.monitor_spec
        return self

    def revised(self, stored: "SavedMonitor | None") -> "SavedMonitor":
        """This one as it is to be stored in the place of that. Raises `Conflict` if that has an edit that this missed.

        A revision is the count of edits, and a random part that tells a monitor from a deleted one of its name.
        """
        if stored is not None and self.model_copy(update={"revision": stored.revision}) == stored:
            return stored
        edits = 0 if stored is None else int((stored.revision or "0").partition(".")[0]) + 1
        if stored is not None and (self.revision is not None or edits > 1):
            stored.require_revision(self.revision)
        return self.model_copy(update={"revision": f"{edits}.{secrets.token_hex(4)}"})

    def require_revision(self, revision: str | None) -> None:
        if revision is None:
            raise Conflict(
                f"{self.name} has been edited; read it, and send your change with the `revision` that it has"
            )
        if revision != self.revision:
            raise Conflict(f"someone has changed {self.name} since you opened it, so nothing was done")

    @property
    def evaluator_spec(self) -> EvaluatorSpec:
        return EvaluatorSpec.model_validate(self.evaluator)

    @property
    def monitor_spec(self) -> MonitorSpec:
        settings = self.model_dump(include={"scope", "where", "sample", "oversample", "adaptive"})
        return validated(MonitorSpec, settings | {"evaluators": [self.name]})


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


def as_yaml(
    name: str, monitor: MonitorSpec, evaluators: dict[str, EvaluatorSpec], alerts: Mapping[str, BaseModel]
) -> str:
    """A monitor as the config file would have it, but for the addresses of its alerts that the file spells out."""
    sections: dict[str, Any] = {
        "evaluators": {key: spec.model_dump(exclude_defaults=True) for key, spec in evaluators.items()},
        "monitors": {name: monitor.model_dump(exclude_defaults=True)},
    }
    if alerts:
        sections["alerts"] = {
            key: spec.model_dump(exclude_defaults=True, exclude={"webhook"}) for key, spec in alerts.items()
        }
    walk_tree(sections)  # prompts as blocks of lines
    yaml, text = YAML(), io.StringIO()
    yaml.width = 1_000
    yaml.indent(sequence=4, offset=2)
    yaml.dump(sections, text)
    return text.getvalue()
