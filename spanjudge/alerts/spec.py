"""The `alerts` section of the config."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from spanjudge.alerts.formats import PAGERDUTY_URL, Format
from spanjudge.alerts.posting import SecretUrl, from_environment
from spanjudge.durations import Seconds
from spanjudge.yaml_files import Section

RULES = ("threshold", "baseline", "error_rate", "no_data", "lag")

Positive = Annotated[Seconds, Field(gt=0)]


class AlertSpec(Section):
    """One rule, watched for one evaluator of a monitor or for each of them."""

    monitor: str
    evaluator: str | None = None
    threshold: float | None = Field(default=None, allow_inf_nan=False)
    baseline: Positive | None = None
    error_rate: float | None = Field(default=None, ge=0, lt=1)
    no_data: Positive | None = None
    lag: Positive | None = None
    direction: Literal["maximize", "minimize"] | None = None  # in place of the evaluator's
    webhook: SecretUrl | None = None
    webhook_env: str | None = Field(default=None, pattern=r"^\w+$")
    format: Format | None = None  # by default, that of the webhook's host
    routing_key_env: str | None = Field(default=None, pattern=r"^\w+$")  # PagerDuty's integration key
    every: Positive = 60

    @model_validator(mode="after")
    def _one_rule_and_one_address(self) -> Self:
        if sum(getattr(self, rule) is not None for rule in RULES) != 1:
            raise ValueError(f"an alert takes exactly one of {', '.join(RULES)}")
        if self.webhook and self.webhook_env:
            raise ValueError("give webhook or webhook_env, not both")
        if (self.format == "pagerduty") != (self.routing_key_env is not None):
            raise ValueError("`format: pagerduty` and routing_key_env, which names the integration key, go together")
        if self.baseline is not None and self.baseline < 600:
            raise ValueError("baseline is how far back to compare with, such as 24h, and at least 10m")
        return self

    @property
    def rule(self) -> str:
        return next(rule for rule in RULES if getattr(self, rule) is not None)

    @property
    def limit(self) -> float:
        """The rule's own number: a score, a share or seconds."""
        return float(getattr(self, self.rule))

    def url(self) -> str | None:
        if self.webhook_env:
            return from_environment(self.webhook_env)
        return self.webhook.get_secret_value() if self.webhook else self.routing_key() and PAGERDUTY_URL

    def routing_key(self) -> str | None:
        return self.routing_key_env and from_environment(self.routing_key_env)
