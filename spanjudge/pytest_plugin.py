"""Has pytest collect a `Suite` whose name starts with `test`.

pytest imports this in every project that has spanjudge installed, so it imports nothing until there is a suite.
"""

import sys
from typing import Any


def pytest_pycollect_makeitem(collector: Any, name: str, obj: object) -> object:
    running = sys.modules.get("spanjudge.experiments.suites.running")
    if running and type(obj) is running.Suite and collector.funcnamefilter(name):
        from spanjudge.experiments.suites.pytest_items import SuiteCollector

        return SuiteCollector.from_parent(collector, name=name, suite=obj)
    return None
