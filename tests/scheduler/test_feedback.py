"""Reports and alerts on annotations that no monitor makes, and on monitors that such annotations set off."""

import json

import pytest

import spanjudge
from spanjudge.storage.annotations import Annotation
from tests.otlp import span
from tests.scheduler.configs import KEYWORD, configure


def give(project, traces, name="thumbs", **fields):
    ids = (f"{trace:032x}" for trace in traces)
    project.store.annotate(
        [Annotation(name=name, scope="trace", trace_id=id, annotator="human", **fields) for id in ids]
    )


def send(project, traces, output="a refund", **options):
    project.send(*(span(trace_id=trace, output=output, **options) for trace in traces))


def lines(project, *arguments):
    return [(line["group"], line["n"], line["mean"]) for line in project.cli("report", *arguments, "--json").json]


def test_feedback_is_reported_once_for_each_target_with_no_config(project):
    send(project, range(1, 7), attributes={"tier": "free"})
    give(project, (1, 2, 3, 99), label="Up", identifier="ann")
    give(project, (3, 4), label="down", identifier="bob")
    give(project, (5,), explanation="only a comment")

    (line,) = project.cli("report", "thumbs", "--json", "--since", "1h").json
    assert (line["n"], line["mean"], line["waiting"], line["agreement"]) == (4, 0.5, 0, None)
    assert line["labels"]["down"]["mean"] == 0.5
    assert lines(project, "thumbs", "--by", "tier") == [("free", 4, 0.5)]
    assert "did you mean 'thumbs'" in project.cli("report", "thumb", code=2).err
    assert "thumbs itself" in project.cli("report", "thumbs", "--where", "annotations['thumbs'].score = 1", code=2).err


def test_scores_of_other_scales_scopes_and_versions_are_not_averaged_together(project):
    send(project, (1, 2, 3), session_id="s")
    give(project, (1,), "stars", score=5, version="1")
    give(project, (2,), "stars", label="good", version="1")
    give(project, (3,), "stars", score=2, version="2")
    project.store.annotate([Annotation(name="stars", scope="session", session_id="s", annotator="human", score=4)])

    found = project.cli("report", "stars", "--json").json
    assert [(line["scope"], line["version"], line["mean"]) for line in found] == [
        ("trace", "2", 2),
        ("trace", "1", 5),
        ("session", "", 4),
    ]


@pytest.mark.parametrize("scope", ["span", "trace"])
def test_a_report_is_split_or_narrowed_by_another_annotation(project, scope):
    configure(project, scope=scope)
    send(project, (1, 2, 5), attributes={"topic": "own"})
    send(project, (3, 4), "sorry")
    project.cli("backfill", "m")
    give(project, (1, 2, 3), label="up")
    give(project, (4,), label="down")
    give(project, (1, 4), "topic", label="billing")

    assert lines(project, "m", "--by", "thumbs") == [("down", 1, 0), ("up", 3, pytest.approx(2 / 3)), (None, 1, 1)]
    assert lines(project, "e", "--where", "annotations['thumbs'].label = 'down'") == [(None, 1, 0)]
    both = lines(project, "m", "--by", "annotations.topic", "--by", "topic")
    assert [group for group, _, _ in both] == [["billing", "own"], ["billing", None], [None, "own"], [None, None]]


def test_alerts_follow_feedback_that_comes_late_or_changes_and_a_monitor_that_it_sets_off(project):
    def firing():
        project.monitor(after_s=300)
        return [warning.split(":")[0] for warning in warnings() if warning.endswith("firing")]

    def warnings():
        return spanjudge.Store(project.store.folder.path).workspace.monitors.status().warnings

    monitors = {"m": {"scope": "trace", "where": "annotations['thumbs'].label = 'down'", "evaluators": ["e"]}}
    alerts = {"unhappy": {"monitor": "thumbs", "threshold": 0.8}, "rightly": {"monitor": "e", "threshold": 0.8}}
    project.configure(json.dumps({"evaluators": {"e": KEYWORD}, "monitors": monitors, "alerts": alerts}))
    project.monitor()
    send(project, range(1, 101), "sorry")
    assert firing() == []
    assert warnings() == ["alert unhappy on thumbs/thumbs: no annotation named 'thumbs' has had a score lately"]

    give(project, range(1, 101), label="down")
    assert firing() == ["alert unhappy on thumbs/thumbs", "alert rightly on m/e"]

    send(project, range(101, 401))
    give(project, range(1, 401), label="up")
    assert firing() == ["alert rightly on m/e"]
