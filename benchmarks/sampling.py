"""Adaptive sampling, rules and `learned`, on public examples with people's labels standing in for a judge.

The simulations call the product's own model, allocation, intervals and alert rules on arrays. No model ever predicts
an example whose reference or question it has seen.
"""

import gzip
import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from benchmarks.harness import Figures, scratch, timed_command
from spanjudge.alerts.rules import AlertState, check_baseline, check_threshold
from spanjudge.analysis.statistics import Z_95, Design, Estimate, Sums, weighted_mean
from spanjudge.evaluators.learning import logistic
from spanjudge.evaluators.learning.features import FOLDS, features, input_order
from spanjudge.evaluators.learning.learned import Learned
from spanjudge.evaluators.learning.training import Examples, fit_model
from spanjudge.scheduler.sampling.learner import MAX_RESULTS
from spanjudge.scheduler.sampling.risk import RiskModel, probabilities
from spanjudge.scheduler.spec import MonitorSpec, rule_share
from spanjudge.storage.cascades import Cascade, Chances
from spanjudge.storage.filters import parse_filter
from spanjudge.storage.lags import paces
from tests.otlp import span
from tests.project import Project

# Each set's failing label, and the field that its rows share.
SETS = {"hallucination": ("hallucinated", "reference"), "correctness": ("incorrect", "input")}
FAILURES, RATE = 0.05, 0.05
ADAPTIVE = MonitorSpec(evaluators=["e"], sample=RATE, adaptive=True)

Array = np.ndarray


class Pool:
    """One labelled set, from which traffic is drawn."""

    def __init__(self, folder: Path, name: str) -> None:
        bad, shared = SETS[name]
        with gzip.open(folder / f"{name}.jsonl.gz") as lines:
            self.rows: list[dict[str, Any]] = [json.loads(line) for line in lines]
        self.inputs = input_order(self.rows[0].keys() - {"expected_label"})
        self.failed = np.array([row["expected_label"] == bad for row in self.rows])
        self.groups = np.unique([row[shared].lower() for row in self.rows], return_inverse=True)[1]
        self.folds = self.groups % FOLDS
        self.matrix = logistic.matrix([features(row, self.inputs) for row in self.rows])

    def draw(self, rng: np.random.Generator, size: int) -> Array:
        bad, good = (rng.choice(np.flatnonzero(self.failed == side), size) for side in (True, False))
        return np.where(rng.random(size) < FAILURES, bad, good)


@dataclass(frozen=True)
class Traffic:
    rows: Array  # of the pool
    failed: Array
    hashes: Array
    truth: float = FAILURES
    share: Array | float = 1.0  # the pacer's, for each target
    rule: Array | float = 0.0  # the probability that rules give each


def traffic(pool: Pool, rng: np.random.Generator, size: int) -> Traffic:
    rows = pool.draw(rng, size)
    return Traffic(rows, pool.failed[rows], rng.random(size))


def adapt(pool: Pool, sent: Traffic, *, live: bool, growth: float = 2) -> Array:
    """Each target's probability. A backfill judges the base sample first; a live evaluator knows only the past."""
    size = len(sent.rows)
    rates = np.broadcast_to(RATE * sent.share, size)
    chances = np.maximum(rates * ADAPTIVE.base_rate(RATE) / RATE, sent.rule)
    start = 0
    while start < size:
        end = start + (max(400, int(start * (growth - 1))) if live else max(size // 8, start))
        known = np.flatnonzero((sent.hashes < chances)[: start if live else size])[-MAX_RESULTS:]
        rows = sent.rows[known]
        model = RiskModel.fit(pool.matrix[rows], sent.failed[known], pool.folds[rows])
        risks = model.risks(pool.matrix, pool.folds) if model else np.zeros(len(pool.rows))
        for rate in np.unique(rates[start:end]):
            part = start + np.flatnonzero(rates[start:end] == rate)
            own = probabilities(risks[sent.rows[part]], np.full(len(part), ADAPTIVE.base_rate(rate)), rate)
            chances[part] = np.maximum(chances[part], own)
        start = end
    return chances


def _design(taken: Array, chances: Array) -> Design:
    own = chances[taken]
    return Design(
        len(chances), np.sum(1 / chances), np.sum(chances), len(own), np.sum(1 / own), np.sum(own**-2), np.sum(own)
    )


def sums(failed: Array, hashes: Array, chances: Array, *, calibrate: bool) -> Sums:
    """As `analysis.tallies` adds them up."""
    taken = hashes < chances
    design = _design(taken, chances)
    found = Sums.of(failed[taken], 1 / chances[taken]).among(design)
    return found.calibrated(design, failed[taken].sum()) if calibrate else found


def _gains(estimate: Estimate, calls: int, failures: int) -> tuple[float, float]:
    """Calls that a plain sample needs for as narrow an interval, and failures found, each per call made."""
    margin = (estimate.high - estimate.low) / 2
    return estimate.mean * (1 - estimate.mean) * (Z_95 / margin) ** 2 / calls, failures / calls / FAILURES


def gain(folder: Path, size: int, seed: int, runs: int = 10) -> Figures:
    """Means over the runs, warm-up included."""
    figures = {}
    for name in SETS:
        pool = Pool(folder, name)
        for mode in ("backfill", "live"):
            found = []
            for rng in np.random.default_rng(seed).spawn(runs):
                sent = traffic(pool, rng, size)
                chances = adapt(pool, sent, live=mode == "live", growth=1.4)
                taken = sent.hashes < chances
                estimate = weighted_mean(sums(sent.failed, sent.hashes, chances, calibrate=True))
                found.append((*_gains(estimate, taken.sum(), sent.failed[taken].sum()), 100 * taken.mean()))
            names = ("plain_calls_x", "failures_x", "sampled_%")
            figures |= {f"{name}_{mode}_{key}": value for key, value in zip(names, np.mean(found, 0), strict=True)}
    return figures


def _with_rule(sent: Traffic, rng: np.random.Generator) -> Traffic:
    """A third of the failures are errors, and 1% of the rest."""
    matches = rng.random(len(sent.rows)) < np.where(sent.failed, 1 / 3, 0.01)
    return replace(sent, rule=matches * 1.0)


def _with_pacing(sent: Traffic, rng: np.random.Generator) -> Traffic:
    shares, size = [1, 0.5, 0.2, 0.7], len(sent.rows) // 4
    rule = _with_rule(sent, rng).rule * np.repeat([*map(rule_share, shares)], size)
    return replace(sent, share=np.repeat(shares, size), rule=rule)


def _with_new_failure(sent: Traffic, rng: np.random.Generator) -> Traffic:
    """In the last quarter, a further 10% fail, and nothing shows which."""
    size = len(sent.rows)
    new = (np.arange(size) >= size * 3 // 4) & (rng.random(size) < 0.1)
    return replace(sent, failed=sent.failed | new, truth=FAILURES + (1 - FAILURES) * 0.1 / 4)


def _with_useless_features(sent: Traffic, rng: np.random.Generator) -> Traffic:
    return replace(sent, failed=rng.random(len(sent.rows)) < FAILURES)


def _designs(pool: Pool, rng: np.random.Generator, size: int) -> Iterator[tuple[str, Traffic, Array, bool]]:
    sent = traffic(pool, rng, size)
    ruled = _with_rule(sent, rng)
    yield "plain", sent, np.full(size, RATE), False
    yield "rules", sent, np.maximum(RATE, ruled.rule), False
    chances = adapt(pool, sent, live=True)
    yield "adaptive", sent, chances, True
    yield "adaptive_late_feedback", sent, np.maximum(chances, ruled.rule), True  # after the target was judged, or not
    yield "adaptive_backfill", sent, adapt(pool, sent, live=False), True
    changes: dict[str, Callable[[Traffic, np.random.Generator], Traffic]] = {
        "rules_pacing": _with_pacing,
        "new_failure": _with_new_failure,
        "useless_features": _with_useless_features,
    }
    for name, change in changes.items():
        changed = change(sent, rng)
        yield f"adaptive_{name}", changed, adapt(pool, changed, live=True), True


def coverage(folder: Path, size: int, seed: int, runs: int = 300) -> Figures:
    """How often the 95% interval holds the true rate, in %, with the two sets taking turns."""
    pools = [Pool(folder, name) for name in SETS]
    found: dict[str, list[tuple[bool, float]]] = {}
    for run, rng in enumerate(np.random.default_rng(seed).spawn(runs)):
        for name, sent, chances, calibrate in _designs(pools[run % 2], rng, size):
            estimate = weighted_mean(sums(sent.failed, sent.hashes, chances, calibrate=calibrate))
            found.setdefault(name, []).append(
                (estimate.low <= sent.truth <= estimate.high, estimate.high - estimate.low)
            )
    figures = {f"{name}_%": 100 * np.mean(each, 0)[0] for name, each in found.items()}
    widths = {name: np.mean(each, 0)[1] for name, each in found.items()}
    return figures | {"useless_features_width_to_plain": widths["adaptive_useless_features"] / widths["plain"]}


def _paces(sent: Traffic, before: Array, rates: Array, waits: Array, hours: Array) -> Array:
    """As `storage.lags` gives them to each target."""
    ids, ruled, found = np.arange(len(rates)), np.flatnonzero(rates > before), np.ones(len(rates))
    targets = {"target": ids, "hour": hours, "rate": rates, "sample_hash": sent.hashes, "waits": waits}
    with duckdb.connect(config={"threads": 1}) as database:
        database.register("targets", pa.table(targets))
        database.register("rules", pa.table({"target": ruled, "rule": ["down"] * len(ruled), "sure": before[ruled]}))
        lagging = database.sql(paces('SELECT *, 0 AS "group" FROM targets')).fetchnumpy()
    found[lagging["target"]] = lagging["pace"]
    return found


def _later_rates(sample: float, own: Array, now: Array, sure: Array) -> Array:
    """Of a monitor with this `sample` that takes what the first has judged, as `storage.cascades` gives them."""
    cascade = Cascade([parse_filter("annotations['first'].status = 'ok'")], {"first": Chances([], "1", None, "1", "1")})
    levels = pa.table(dict(zip(cascade.values, (own, now, sure), strict=True)))
    rate = cascade.done_under(cascade.lowest("own", str(sample)))
    return duckdb.from_arrow(levels).select(f"{rate} AS rate").fetchnumpy()["rate"]


def coverage_while_waiting(folder: Path, size: int, seed: int, runs: int = 300) -> Figures:
    """Coverage and the average estimate, in %, on a day when the judge has not got to all that late feedback added.

    The figures are those of the monitor with the rule, and of a later one that samples half of all traffic.
    """
    pools, hours = [Pool(folder, name) for name in SETS], np.arange(size) * 24 // size
    found: dict[str, list[tuple[bool, float]]] = {}
    for run, rng in enumerate(np.random.default_rng(seed).spawn(runs)):
        sent = _with_rule(traffic(pools[run % 2], rng, size), rng)
        plain, adapted = np.full(size, RATE), adapt(pools[run % 2], replace(sent, rule=0.0), live=True)
        cases = {
            "all_wait": (plain, sent.hashes >= plain),
            "half_wait": (plain, (sent.hashes >= plain) & (rng.random(size) < 0.5)),
            "newest_wait": (plain, (sent.hashes >= plain) & (hours >= 16)),
            "budget_spent": (plain, (hours >= 18) | ((sent.hashes >= plain) & (hours >= 12))),
            "adaptive_all_wait": (adapted, sent.hashes >= adapted),
        }
        for name, (before, waits) in cases.items():
            rates = np.maximum(before, sent.rule)
            now, done = rates * _paces(sent, before, rates, waits, hours), (sent.hashes < rates) & ~waits
            later, both = _later_rates(0.5, rates, now, before), done & (sent.hashes < 0.5)
            steps = {
                "first": Sums.of(sent.failed[done], 1 / now[done]).among(_design(sent.hashes < rates, now)),
                "later": Sums.of(sent.failed[both], 1 / later[both]),
            }
            for step, own in steps.items():
                estimate = weighted_mean(own)
                found.setdefault(f"{name}_{step}", []).append((estimate.low <= FAILURES <= estimate.high, own.mean))
    means = {name: 100 * np.mean(each, 0) for name, each in found.items()}
    return {f"{name}_{key}_%": each[n] for name, each in means.items() for n, key in enumerate(("covered", "mean"))}


def alerts(folder: Path, days: int, seed: int) -> Figures:
    """Days with an alert, checked every half hour. The threshold is the true rate, which is the hardest case.

    On the `doubled` days, the last six hours have as many failures again, of a kind that the model has not seen.
    """
    pool, figures = Pool(folder, "hallucination"), {}
    rng = np.random.default_rng(seed)
    rows = pool.draw(rng, 3_000)
    risks = RiskModel.fit(pool.matrix[rows], pool.failed[rows], pool.folds[rows]).risks(pool.matrix, pool.folds)
    for per_bucket in (20, 200):
        for day in range(days + days // 5):
            sent, doubled = traffic(pool, rng, 288 * per_bucket), day >= days
            size = len(sent.rows)
            failed = sent.failed | (doubled & (np.arange(size) >= size * 3 // 4) & (rng.random(size) < FAILURES))
            designs = {
                "plain": np.full(size, RATE),
                "rules": np.maximum(RATE, _with_rule(sent, rng).rule),
                "adaptive": probabilities(risks[sent.rows], np.full(size, ADAPTIVE.base_rate(RATE)), RATE),
            }
            for name, chances in designs.items():
                parts = zip(*(each.reshape(288, -1) for each in (failed, sent.hashes, chances)), strict=True)
                buckets = [sums(*part, calibrate=False) for part in parts]
                key = f"{name}_{per_bucket}_a_bucket_{f'caught_of_{days // 5}' if doubled else f'false_of_{days}'}"
                figures[key] = figures.get(key, 0) + any(map(_fires, (buckets[:n] for n in range(6, 289, 6))))
    return dict(sorted(figures.items()))


def _fires(buckets: list[Sums]) -> bool:
    history = {300 * n: each for n, each in enumerate(buckets) if each.n}
    by_threshold = check_threshold(AlertState(), history, threshold=FAILURES, direction="minimize")
    return by_threshold.firing or check_baseline(AlertState(), history, direction="minimize").firing


def learned(folder: Path, seed: int, labels: int = 400, runs: int = 10) -> Figures:
    """Accuracy in % on unseen rows at even odds, from labels drawn at even odds, and at the set's own."""
    figures = {}
    for name in SETS:
        pool = Pool(folder, name)
        for odds in ("even", "own"):
            found = []
            for rng in np.random.default_rng(seed).spawn(runs):
                seen = (rng.random(pool.groups.max() + 1) < 0.5)[pool.groups]
                sides = [seen & pool.failed, seen & ~pool.failed] if odds == "even" else [seen]
                some = [rng.choice(np.flatnonzero(side), labels // len(sides), replace=False) for side in sides]
                evaluator = Learned(fit_model(_examples(pool, np.concatenate(some)))[0])
                unseen = [np.flatnonzero(~seen & (pool.failed == side))[:1_000] for side in (True, False)]
                right = [
                    np.mean([evaluator.evaluate(pool.rows[n]).label == pool.rows[n]["expected_label"] for n in own])
                    for own in unseen
                ]
                found.append(100 * np.mean(right))
            figures |= {f"{name}_{odds}_odds_%": np.mean(found), f"{name}_{odds}_odds_worst_%": min(found)}
    return figures


def _examples(pool: Pool, places: Array) -> Examples:
    rows = [pool.rows[n] for n in places]
    labels = [row["expected_label"] for row in rows]
    return Examples(rows, labels, [1.0] * len(rows), {name: name for name in pool.inputs}, {}, "neutral")


def _trace_id(rng: np.random.Generator, fold: int) -> str:
    """One that the sampler puts in this fold."""
    while True:
        id = rng.bytes(16).hex()
        if (int.from_bytes(hashlib.md5(id.encode()).digest()[:8], "little") >> 11) % FOLDS == fold:
            return id


def _store(project: Project, pool: Pool, rng: np.random.Generator, size: int) -> dict[str, bool]:
    """Traces of the hallucination set. Returns whether each fails."""
    traces = [(_trace_id(rng, pool.folds[n]), n) for n in pool.draw(rng, size)]
    for start in range(0, size, 5_000):
        some = [(id, pool.rows[n]) for id, n in traces[start : start + 5_000]]
        project.send(
            *(
                span(kind="AGENT", trace_id=id, input=row["input"], output=row["output"], documents=[row["reference"]])
                for id, row in some
            )
        )
    return {id: bool(pool.failed[n]) for id, n in traces}


_PEOPLE = """
import json, pathlib
LABELS = json.loads(pathlib.Path(__file__).with_name("labels.json").read_text())

def hallucinated(input, output, reference):
    return LABELS[output + "".join(reference)]
"""


def end_to_end(folder: Path, size: int, seed: int) -> Figures:
    """One run of `spanjudge backfill` and `report`, with an evaluator that looks people's labels up."""
    pool = Pool(folder, "hallucination")
    with scratch() as project:
        failing = _store(project, pool, np.random.default_rng(seed), size)
        labels = {row["output"] + row["reference"]: bool(bad) for row, bad in zip(pool.rows, pool.failed, strict=True)}
        project.write("labels.json", json.dumps(labels))
        project.write("people.py", _PEOPLE)
        evaluator = {"python": "people:hallucinated", "direction": "minimize"}
        monitor = {"scope": "trace", "sample": RATE, "adaptive": True, "evaluators": ["e"]}
        project.configure(json.dumps({"evaluators": {"e": evaluator}, "monitors": {"m": monitor}}))
        seconds = timed_command(project, "backfill", "m")
        ((calls, failures),) = project.sql("SELECT count(*), sum(score) FROM results")
        row = project.cli("report", "m", "--json", "--data", project.store.folder.path).json[0]
    estimate = Estimate(row["n"], row["mean"], row["low"], row["high"])
    figures = dict(zip(("plain_calls_x", "failures_x"), _gains(estimate, calls, failures), strict=True))
    shares = {"true": np.mean([*failing.values()]), "mean": estimate.mean, "low": estimate.low, "high": estimate.high}
    return (
        figures
        | {"calls": calls, "scored": row["n"], "backfill_s": seconds}
        | {f"{key}_%": 100 * value for key, value in shares.items()}
    )


def learned_backfill(folder: Path, size: int, seed: int) -> Figures:
    """`spanjudge backfill` as a command, so with its start."""
    pool, rng = Pool(folder, "hallucination"), np.random.default_rng(seed)
    with scratch() as project:
        _store(project, pool, rng, size)
        project.write("labels.jsonl", "\n".join(json.dumps(pool.rows[n]) for n in rng.choice(len(pool.rows), 400)))
        timed_command(project, "train", "model.json", "labels.jsonl")
        evaluator, figures = {"use": "learned", "model": "model.json"}, {}
        for scope in ("span", "trace"):
            monitors = {"m": {"scope": scope, "evaluators": ["e"]}}
            project.configure(json.dumps({"evaluators": {"e": evaluator}, "monitors": monitors}))
            figures[f"{scope}s_per_s"] = size / timed_command(project, "backfill", "m")
    return figures
