"""How often `explain` finds a planted cause, beside pysubgroup if that is installed, and how long it takes."""

import importlib.util
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

import spanjudge
from benchmarks.causes import Traffic, requests, traffic
from benchmarks.harness import Figures, scratch, timed_command
from spanjudge.collector.checking import check
from tests.project import Project

MIN_JACCARD = 0.75


@contextmanager
def scored(made: Traffic, *, extra_spans: int = 0) -> Iterator[Project]:
    with scratch({"use": "contains_keyword", "keyword": "Right"}, scope="trace") as project:
        for body in requests(made, ends_ns=time.time_ns(), extra_spans=extra_spans):
            project.store.folder.inbox.put([check(body, "spans", "json").entry])
            if project.store.folder.inbox.progress().waiting_bytes > 100 << 20:
                project.store.writer.catch_up()
        project.cli("backfill", "m", "--data", project.store.folder.path, "--config", project.path / "spanjudge.yaml")
        yield project


def ours(made: Traffic) -> list[np.ndarray]:
    """The traces that each finding's filter opens."""
    with scored(made) as project:
        findings = spanjudge.explain("m", data=project.store, config=project.path / "spanjudge.yaml")["findings"]
        ids = [project.store.traces(finding["where"]).trace_id for finding in findings[:2]]
    return [np.isin(np.arange(len(made.failed)), [int(id, 16) - 1 for id in own]) for own in ids]


def peers(made: Traffic) -> list[np.ndarray]:
    """pysubgroup's beam search to depth 3. It gets the traits as a table, and is told when the causes were at work."""
    import pandas as pd
    import pysubgroup as ps

    table = pd.DataFrame(made.columns).assign(failed=made.failed)
    at_work = table[made.later]
    conditions = ps.create_selectors(at_work, nbins=10, intervals_only=False, ignore=["failed"])
    target = ps.BinaryTarget("failed", True)
    task = ps.SubgroupDiscoveryTask(at_work, target, conditions, ps.StandardQF(0.5), result_set_size=2, depth=3)
    return [np.asarray(result[1].covers(table)) for result in ps.BeamSearch(beam_width=10).execute(task).results]


def is_found(made: Traffic, slices: list[np.ndarray]) -> bool:
    """Whether each cause is among as many first findings as there are causes."""
    first = slices[: len(made.causes)]
    return all(any((own & cause).sum() >= MIN_JACCARD * (own | cause).sum() for own in first) for cause in made.causes)


def accuracy(runs: int, seed: int) -> Figures:
    peer = {"pysubgroup": peers} if importlib.util.find_spec("pysubgroup") else {}
    figures = {}
    for title, n, causes in (("8,000 traces", 8_000, 1), ("2,000 traces", 2_000, 1), ("two causes", 8_000, 2)):
        made = [traffic(n, seed + run, causes=causes) for run in range(runs)]
        for name, search in ({"explain": ours} | (peer if (n, causes) != (8_000, 1) else {})).items():
            figures[f"{title}: % found by {name}"] = 100 * np.mean([is_found(each, search(each)) for each in made])
    calm = (traffic(2_000, seed + run, causes=0) for run in range(3 * runs))
    return figures | {"no cause: % with a finding": 100 * np.mean([bool(ours(each)) for each in calm])}


def speed(traces: int, seed: int) -> Figures:
    """Each trace has ten spans."""
    with scored(traffic(traces, seed), extra_spans=6) as project:
        return {"command, s": timed_command(project, "explain", "m")}
