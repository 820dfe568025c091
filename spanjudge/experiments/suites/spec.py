"""The `suites` section of the config, and the gates that a suite must clear."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from spanjudge.durations import Seconds
from spanjudge.yaml_files import Section

Share = Annotated[float, Field(ge=0, le=1)]
Number = Annotated[float, Field(allow_inf_nan=False)]


class Gates(Section):
    """What a suite must reach. With no minimum, maximum or largest drop, every result must pass."""

    min_pass_rate: Share | None = None  # for each metric, among the cases that it could judge
    min_score: dict[str, Number] = Field(default_factory=dict)  # for a metric's mean, by its name
    max_score: dict[str, Number] = Field(default_factory=dict)
    min_pass_hat_k: dict[str, Share] = Field(default_factory=dict)  # for the chance that k runs of a case all pass
    min_pass_at_k: dict[str, Share] = Field(default_factory=dict)  # that at least one of them does
    k: Annotated[int, Field(ge=1)] | None = None  # by default the suite's repetitions
    max_drop: Annotated[float, Field(ge=0)] | None = None  # how much worse than the baseline a metric may be
    baseline: str | None = None  # an experiment's id or name; by default the suite's best runs that passed
    max_invalid: Annotated[float, Field(ge=0, lt=1)] = 0.0  # the share of cases that a metric may fail to judge

    @property
    def needs_baseline(self) -> bool:
        return self.max_drop is not None or self.baseline is not None


class SuiteSpec(Section):
    target: Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")]  # module:function, imported from beside the config
    evaluators: Annotated[list[str], Field(min_length=1)]  # keys of the config's `evaluators`
    dataset: str | None = None
    version: Annotated[int, Field(ge=1)] | None = None  # of the dataset; by default its latest
    cases: Path | list[dict[str, Any]] | None = None  # a file beside the config, or the cases themselves
    input_keys: str | list[str] | None = None
    expected_keys: str | list[str] | None = None
    repetitions: Annotated[int, Field(ge=1)] = 1
    concurrency: Annotated[int, Field(ge=1)] | None = None
    timeout: Annotated[Seconds, Field(gt=0)] | None = None  # for each call of the target
    gates: Gates = Gates()

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.dataset is None) == (self.cases is None):
            raise ValueError("give either `dataset`, a stored dataset's name, or `cases`, a file or a list")
        if self.version is not None and self.dataset is None:
            raise ValueError("`version` goes with `dataset`")
        return self
