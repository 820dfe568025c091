"""A Ray cluster of two nodes on loopback, run as a script. A line on stdin kills the second node; its end stops all."""

import json
import os
import sys

from spanjudge.execution.ray_pool import private_cluster

with private_cluster() as options:
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        options |= {"num_cpus": 1, "object_store_memory": 80 << 20}
        quick_to_notice = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
        cluster.add_node(**options, no_monitor=True, include_log_monitor=False, _system_config=quick_to_notice)
        second = cluster.add_node(**options)
        settings = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
        raylet = second.all_processes["raylet"][0].process
        print(json.dumps({"address": cluster.address, "env": settings, "second": str(raylet.pid)}), flush=True)
        for _ in sys.stdin:
            cluster.remove_node(second, allow_graceful=False)
    finally:
        cluster.shutdown()
