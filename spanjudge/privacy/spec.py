"""The `retention`, `redact` and `backup` sections of the config. The first two become the data folder's policy."""

import logging
import re
from typing import Annotated, Self

import msgspec
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from spanjudge.durations import Seconds
from spanjudge.errors import UsageError
from spanjudge.privacy.policy import Before, Policy, Redaction, RuleName, read_policy, write_policy
from spanjudge.storage.folder import Folder
from spanjudge.storage.paths import bucket_url
from spanjudge.yaml_files import Section

HOLD_S = 600

log = logging.getLogger(__name__)


def _compiles(pattern: str) -> str:
    try:
        if re.fullmatch(pattern, ""):
            raise ValueError("this pattern matches empty text")
    except re.error as error:
        raise ValueError(f"this is not a regular expression: {error}") from None
    return pattern


def _age(written: object) -> object:
    if isinstance(written, int | float):  # whoever writes `spans: 30` hardly wants them gone in 30 seconds
        raise ValueError(f"give the age with its unit, such as {written}d")
    if isinstance(written, str) and (found := re.fullmatch(r"\s*(\d+(?:\.\d+)?) ?[mM]\s*", written)):
        days = float(found[1]) * 30
        raise ValueError(f"{written} is ambiguous: write {days:g}d for months, or {found[1]}min for minutes")
    return written


Age = Annotated[Seconds, Field(gt=0), BeforeValidator(_age)]


class RetentionSpec(Section):
    """How long after their arrival rows are deleted. Unset, they are kept."""

    spans: Age | None = None
    annotations: Age | None = None


class RedactSpec(Section):
    rules: list[RuleName] | None = None
    patterns: dict[Annotated[str, Field(pattern=r"^[\w-]+$")], Annotated[str, AfterValidator(_compiles)]] | None = None
    before: Before = "storage"

    @model_validator(mode="after")
    def _says_what(self) -> Self:
        if self.model_fields_set and not self.is_given:
            raise ValueError("say what to redact, such as rules: [email, card, api_key]")
        return self

    @property
    def is_given(self) -> bool:
        return self.rules is not None or self.patterns is not None

    @property
    def redaction(self) -> Redaction | None:
        rules, patterns = tuple(sorted(set(self.rules or ()))), tuple((self.patterns or {}).items())
        return Redaction(rules, patterns, self.before) if rules or patterns else None


def _in_a_bucket(written: str) -> str:
    if (url := bucket_url(written)) is None:
        raise ValueError("write s3://BUCKET/PREFIX; a schedule cannot back up to a folder")
    return url


def _not_too_often(seconds: float) -> float:
    if seconds < 60:
        raise ValueError("give a minute or more, with its unit, such as 15m or 24h")
    return seconds


class BackupSpec(Section):
    to: Annotated[str, AfterValidator(_in_a_bucket)]
    every: Annotated[Seconds, AfterValidator(_not_too_often)] = 3_600


def keep_policy(folder: Folder, retention: RetentionSpec, redact: RedactSpec, *, reloading: bool = False) -> None:
    """Make this the folder's policy. Where the config is silent, redaction goes on and deleting stops.

    A new age says how much it deletes. If a running server has just read it from an edit, that waits for `HOLD_S`.
    """
    from spanjudge.privacy.retention import overdue  # reading a config is spared the import of the rules

    stored = read_policy(folder)
    if stored.redaction and not redact.is_given:
        log.warning("the data folder's redact rules still apply; to end them, configure `redact: {rules: []}`")
    if (stored.spans_s or stored.annotations_s) and not (retention.spans or retention.annotations):
        log.warning("no retention is configured, so old data is no longer deleted")
    redaction = redact.redaction if redact.is_given else stored.redaction
    policy = Policy(
        redaction, retention.spans, retention.annotations, attributes=stored.attributes, prices=stored.prices
    )
    if policy.ages() == stored.ages():
        policy = msgspec.structs.replace(policy, held_until_s=stored.held_until_s)
    elif doomed := overdue(folder, policy):
        when = f"in {HOLD_S // 60} minutes, unless the config is changed again" if reloading else "now"
        counted = " and ".join(f"{count:,} {name}" for name, count in doomed.items())
        log.warning("the new retention deletes %s %s", counted, when)
        if reloading:
            policy = msgspec.structs.replace(policy, held_until_s=folder.inbox.clock() + HOLD_S)
    if policy != stored:
        write_policy(folder, policy)


def offer_policy(folder: Folder, retention: RetentionSpec, redact: RedactSpec) -> None:
    """`keep_policy` for a command, which must not change the rules under a running server."""
    if not folder.has_server():
        keep_policy(folder, retention, redact)
    elif redact.is_given and redact.redaction != read_policy(folder).redaction:
        raise UsageError(f"the server on {folder.path} runs with other redact rules than this config has")
