"""Evaluate OpenTelemetry LLM traces with code and LLM judges.

The public names are those in `__all__` of the modules below. They load on first use, so importing this is instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING

# Lightest first: finding a name loads the modules before its own.
_PUBLIC_MODULES = (
    "errors",
    "evaluators",
    "experiments",
    "store",
    "storage.frames.evaluations",
    "storage.frames.trace_dataset",
    "reporting",
)

if TYPE_CHECKING:
    from spanjudge.errors import *  # noqa: F403
    from spanjudge.evaluators import *  # noqa: F403
    from spanjudge.experiments import *  # noqa: F403
    from spanjudge.reporting import *  # noqa: F403
    from spanjudge.storage.frames.evaluations import *  # noqa: F403
    from spanjudge.storage.frames.trace_dataset import *  # noqa: F403
    from spanjudge.store import *  # noqa: F403
else:

    def _modules():
        return (import_module(f"{__name__}.{name}") for name in _PUBLIC_MODULES)

    def __getattr__(name):
        if name == "__all__":
            return __dir__()
        for module in () if name.startswith("_") else _modules():
            if name in module.__all__:
                return getattr(module, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted(name for module in _modules() for name in module.__all__)
