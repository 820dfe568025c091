"""`pyarrow.compute`, loaded on first use. Its import takes 40 ms, and a command that only reads has no need of it."""

from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("__"):  # asked by the import system
        raise AttributeError(name)
    import pyarrow.compute

    return getattr(pyarrow.compute, name)
