"""The `alerts` and `webhooks` sections of the config."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from spanjudge.alerts.formats import PAGERDUTY_URL, Format
from spanjudge.alerts.posting import SecretUrl, from_environment
from spanjudge.durations import Seconds
from spanjudge.yaml_files import Section

RULES = ("threshold", "baseline", "error_rate", "no_data", "lag")

Positive = Annotated[Seconds, Field(gt=0)]
Variable = Annotated[str, Field(pattern=r"^\w+$")]  # of the environment


class WebhookSpec(Section):
    """An address to which the alerts of saved monitors may go. They know it only by its name."""

    url: SecretUrl | None = None
    url_env: Variable | None = None
    format: Format | None = None
    routing_key_env: Variable | None = None

    @model_validator(mode="after")
    def _one_address(self) -> Self:
        if (self.url and self.url_env) or not (self.url or self.url_env or self.routing_key_env):
            raise ValueError("give either url or url_env")
        _require_key_for_pagerduty(self.format, self.routing_key_env)
        return self


class AlertRule(Section):
    threshold: float | None = Field(default=None, allow_inf_nan=False)
    baseline: Positive | None = None
    error_rate: float | None = Field(default=None, ge=0, lt=1)
    no_data: Positive | None = None
    lag: Positive | None = None
    direction: Literal["maximize", "minimize"] | None = None  # in place of the evaluator's
    every: Positive = 60

    @model_validator(mode="after")
    def _one_rule(self) -> Self:
        if sum(getattr(self, rule) is not None for rule in RULES) != 1:
            raise ValueError(f"an alert takes exactly one of {', '.join(RULES)}")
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


class SavedAlert(AlertRule):
    """An alert of a saved monitor."""

    webhook: str | None = Field(default=None, description="A key of `webhooks:` in the config.")
    every: Annotated[Seconds, Field(ge=1)] = 60

    def spec(self, monitor: str, to: WebhookSpec | None) -> "AlertSpec":
        rule = AlertSpec(monitor=monitor, **self.model_dump(exclude={"webhook"}, exclude_defaults=True))
        if to is None:
            return rule
        address = {"webhook": to.url, "webhook_env": to.url_env}
        return rule.model_copy(update=address | {"format": to.format, "routing_key_env": to.routing_key_env})


class AlertSpec(AlertRule):
    """One rule, watched for one evaluator of a monitor or for each of them."""

    monitor: str
    evaluator: str | None = None
    webhook: SecretUrl | None = None
    webhook_env: Variable | None = None
    format: Format | None = None  # by default, that of the webhook's host
    routing_key_env: Variable | None = None  # PagerDuty's integration key

    @model_validator(mode="after")
    def _one_address(self) -> Self:
        if self.webhook and self.webhook_env:
            raise ValueError("give webhook or webhook_env, not both")
        _require_key_for_pagerduty(self.format, self.routing_key_env)
        return self

    def url(self) -> str | None:
        if self.webhook_env:
            return from_environment(self.webhook_env)
        return self.webhook.get_secret_value() if self.webhook else self.routing_key() and PAGERDUTY_URL

    def routing_key(self) -> str | None:
        return self.routing_key_env and from_environment(self.routing_key_env)


def _require_key_for_pagerduty(format: Format | None, routing_key_env: str | None) -> None:
    if (format == "pagerduty") != (routing_key_env is not None):
        raise ValueError("`format: pagerduty` and routing_key_env, which names the integration key, go together")
