"""Reports over several folders. Every folder's clock stands at one time, so that their `seq` values collide."""

import json
import time
from contextlib import chdir
from pathlib import Path

import pandas as pd
import pytest

import spanjudge
from spanjudge import Store, TraceEvaluations
from tests.otlp import span
from tests.project import Project

NOW_S = time.time()


def call(id, output="good", **more):
    return span(**{"trace_id": id, "span_id": id, "output": output, "start_ns": int(NOW_S - 60) * 10**9} | more)


def shard(name, spans, *, keyword="good", config=(), **monitor):
    Path(name).mkdir()
    with chdir(name):
        own = Project(Path.cwd())
        own.store.folder.inbox.clock = lambda: NOW_S
        evaluators = {"e": {"use": "contains_keyword", "keyword": keyword}}
        monitors = {"m": {"evaluators": ["e"], **monitor}}
        own.configure(json.dumps({"evaluators": evaluators, "monitors": monitors, **dict(config)}))
        own.store.workspace.apply_policy()
        own.send(*spans)
        own.cli("backfill", "m")
    return f"{name}/.spanjudge"


def both(a, b):
    return "--data", a, "--data", b


@pytest.mark.parametrize("scope", ["span", pytest.param("trace", marks=pytest.mark.slow)])
def test_each_folders_targets_weigh_by_its_own_rates(project, scope):
    rule = [{"where": "name = 'rare'", "sample": 1}]
    a = shard("a", [call(n, attributes={"zone": "a"}) for n in range(1, 101)], scope=scope, where="kind='LLM'")
    failing = [call(n, "bad", name="chat" if n % 10 else "rare", attributes={"zone": "b"}) for n in range(101, 301)]
    b = shard("b", failing, scope=scope, where="kind = 'LLM'", sample=0.25, oversample=rule)
    assert Store([a, b]).rows("SELECT count(DISTINCT seq) AS n FROM spans") == [{"n": 200}]
    weights = Store(b).sql("SELECT weight FROM results").weight
    assert set(weights) == {1, 4}

    for data in (both(a, b), both(b, a)):
        (line,) = project.cli("report", "m", "--since", "1h", "--json", *data).json
        assert (line["n"], line["waiting"]) == (100 + len(weights), 0)
        assert line["mean"] == pytest.approx(100 / (100 + weights.sum()))
    found = spanjudge.explain("m", data=[a, b])
    assert found["mean"] == pytest.approx(line["mean"])
    assert "zone" in found["findings"][0]["where"]


@pytest.mark.slow
def test_a_trace_in_two_folders_counts_once_and_feedback_finds_it_in_either(project):
    a = shard("a", [call(1), call(2, "bad")])
    b = shard("b", [call(3), call(2, "bad")])
    for folder, who, label in ((a, "ann", 0), (b, "bob", 1), (b, "cy", 1)):
        labels = TraceEvaluations("liked", pd.DataFrame({"trace_id": [f"{3:032x}"], "score": [label]}))
        Store(folder).log_evaluations(labels, annotator="human", identifier=who)
    project.cli("backup", "copy", "--data", a)

    for data in ([a, b], [b, a], ["copy", b, a]):
        assert spanjudge.report("m", data=data)[["n", "mean"]].to_numpy().tolist() == [[3, pytest.approx(2 / 3)]]
        assert spanjudge.report("liked", data=data)[["n", "mean"]].to_numpy().tolist() == [[1, 1]]


@pytest.mark.slow
def test_versions_are_kept_apart_and_a_folder_that_lags_is_named(project, caplog):
    a = shard("a", [call(1), call(2)])
    b = shard("b", [call(3)], keyword="fine")
    Store("empty")

    found = spanjudge.report("m", data=["empty", a, b])

    assert found[["current", "n", "mean", "waiting"]].to_numpy().tolist() == [[True, 1, 0, 0], [False, 2, 1, 0]]
    assert f"{Path('empty').resolve()} or {Path(a).resolve()}, so" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("scope", ["trace", "session"])
def test_targets_that_are_split_between_folders_are_refused_unless_few(project, caplog, scope):
    a = shard("a", [call(n, session_id=str(n)) for n in range(1, 151)], scope=scope)
    parts = [call(n + 500, session_id=str(n), **({"trace_id": n} if scope == "trace" else {})) for n in range(1, 4)]
    few, many = shard("few", parts[:1], scope=scope), shard("many", parts, scope=scope)

    assert spanjudge.report("m", data=[a, few]).n.tolist() == [150]
    assert f"1 of the 150 {scope}s of m are split" in caplog.text
    for command in ("report", "explain"):
        assert f"3 of the 150 {scope}s of m are split" in project.cli(command, "m", *both(a, many), code=2).err


@pytest.mark.slow
def test_users_are_not_grouped_across_folders_whose_keys_differ(project, caplog):
    redact, ann = {"redact": {"rules": ["email"]}}, {"user.id": "ann@example.com"}
    a, b = (shard(name, [call(id, attributes=ann)], config=redact) for id, name in enumerate("ab", 1))

    assert spanjudge.report("m", where="user_id = 'ann@example.com'", data=[a, b]).n.tolist() == [2]
    assert "do not share one id.key" in project.cli("report", "m", "--by", "user_id", *both(a, b), code=2).err
    project.cli("sql", "SELECT count(DISTINCT user_id) FROM spans", *both(a, b))
    assert "do not share one id.key" in caplog.text


@pytest.mark.slow
def test_a_cascade_is_weighed_within_each_folder(project):
    folders = []
    for number, (rate, output) in enumerate(((1, "good fine"), (0.25, "good"))):
        folders.append(
            shard(name := f"s{number}", [call(100 * number + n, output) for n in range(1, 101)], sample=rate)
        )
        config = json.loads(Path(name, "spanjudge.yaml").read_text())
        config["evaluators"]["later"] = {"use": "contains_keyword", "keyword": "fine"}
        config["monitors"]["second"] = {"evaluators": ["later"], "where": "annotations['e'].score = 1"}
        project.configure(json.dumps(config))
        project.cli("backfill", "second", "--data", folders[-1])
    (sampled,) = spanjudge.report("m", data=folders[1]).n

    (line,) = project.cli("report", "second", "--json", *both(*folders)).json

    assert (line["n"], line["mean"]) == (100 + sampled, pytest.approx(100 / (100 + 4 * sampled)))
