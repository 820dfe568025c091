"""Datasets, experiments and eval suites: two thin fronts on the one evaluator and the one runner.

Nothing here needs a server. pandas, NumPy, the store and the OpenTelemetry SDK load only when they are used.
So do the names in `public.py`, as every command that reads a config imports this package for its `suites` section.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from spanjudge.experiments.public import *  # noqa: F403
else:

    def __getattr__(name):
        public = import_module(f"{__name__}.public")
        if name != "__all__" and name not in public.__all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(public, name)

    def __dir__():
        return sorted(__getattr__("__all__"))
