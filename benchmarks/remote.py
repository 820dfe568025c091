"""Reading spans into pandas through a server, against reading its folder."""

import time

from benchmarks import harness
from benchmarks.harness import Figures, over_http, scratch, send_all
from spanjudge import Store


def reading(spans: int, seed: int) -> Figures:
    """Each way twice, in turn. The better run of each counts."""
    with scratch() as project:
        server = project.serve()
        send_all(harness.bodies(spans, seed), lambda: over_http(server.http_port))
        stores, rates = {"local": project.store, "remote": Store(server.url)}, {"local": 0.0, "remote": 0.0}
        project.store.workspace.catch_up()
        for name, store in [*stores.items()] * 2:
            began = time.perf_counter()
            rates[name] = max(rates[name], len(store.spans().dataframe) / (time.perf_counter() - began))
    return {f"{name}_spans_per_s": rate for name, rate in rates.items()} | {"ratio": rates["remote"] / rates["local"]}
