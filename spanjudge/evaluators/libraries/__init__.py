"""Metrics of autoevals, Ragas and DeepEval, as evaluators. Each is known by its methods, so no library is imported."""

from typing import Literal


def library_of(metric: object) -> Literal["autoevals", "ragas", "deepeval"] | None:
    """Of a metric, or of its class."""
    kind = metric if isinstance(metric, type) else type(metric)
    if hasattr(kind, "eval") and hasattr(kind, "eval_async"):
        return "autoevals"
    if any(hasattr(kind, method) for method in ("single_turn_ascore", "multi_turn_ascore", "ascore")):
        return "ragas"
    return "deepeval" if hasattr(kind, "measure") and hasattr(kind, "is_successful") else None
