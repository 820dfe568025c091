"""Monitors that run when another result arrives, and evaluators that read such results."""

import json

import pytest

from spanjudge.config import load_config
from spanjudge.evaluators import bind_evaluator, create_evaluator
from spanjudge.scheduler.saved import SavedMonitor
from spanjudge.storage.annotations import Annotation
from tests.otlp import span
from tests.scheduler.configs import KEYWORD, answer, answers

DOWN = "annotations['thumbs'].label = 'down'"
FAILED_CHEAP = "annotations['cheap'].score = 0"


def start(project, evaluators=None, **monitors):
    """Each monitor runs the evaluator of its name."""
    evaluators = dict.fromkeys(monitors, KEYWORD) | (evaluators or {})
    monitors = {name: {"scope": "trace", "evaluators": [name], **spec} for name, spec in monitors.items()}
    project.configure(json.dumps({"evaluators": evaluators, "monitors": monitors}, indent=1))
    project.monitor()


def thumbs(project, *traces, label="down", **fields):
    rows = [{"scope": "trace", "trace_id": f"{trace:032x}"} for trace in traces] or [{}]
    project.store.annotate([Annotation(name="thumbs", annotator="human", label=label, **row | fields) for row in rows])


def judged(project, name):
    return [
        int(id, 16) for (id,) in project.sql("SELECT trace_id FROM annotation_rows WHERE name = ? ORDER BY 1", name)
    ]


def counts(project, *stages):
    return {each["monitor"]: [each[stage] for stage in stages] for each in project.cli("status", "--json").json}


def test_a_thumbs_down_runs_a_monitor_whether_it_comes_before_the_spans_or_long_after(project):
    project.send(*answers(2))  # from before the monitor
    start(project, m={"where": DOWN})
    thumbs(project, 3)
    project.send(*answers(3, first=3))
    project.monitor(after_s=11)
    assert judged(project, "m") == [3]
    assert "unless a new result of thumbs" in project.cli("why", f"{4:032x}").out

    project.skew_s += 86_400
    thumbs(project, 1, 4)
    thumbs(project, 5, label="up")
    assert counts(project, "waiting") == {"m": [2]}
    project.monitor()  # with no second wait for quiet
    assert judged(project, "m") == [1, 3, 4]
    assert counts(project, "scored", "filtered_out", "waiting", "not_seen") == {"m": [3, 1, 0, 1]}
    assert project.sql("SELECT sum(weight) FROM results WHERE name = 'm'") == [(3,)]

    thumbs(project, 4, label="up")
    project.monitor()
    assert project.cli("report", "m", "--json", "--since", "1d").json[0]["n"] == 2
    assert "does not match the filter now" in project.cli("why", f"{4:032x}").out
    thumbs(project, 4)
    project.monitor()
    assert judged(project, "m") == [1, 3, 4]


def test_a_result_of_any_scope_runs_monitors_of_every_scope(project):
    scopes = ("span", "document", "trace", "session")
    start(project, **{scope: {"scope": scope, "where": DOWN} for scope in scopes})
    project.send(*(answer(n, span_id=n, session_id=f"s{n}") for n in (1, 2, 3, 4)))
    project.monitor(after_s=2_000)
    thumbs(project, 1)
    thumbs(project, scope="span", span_id=f"{2:016x}")
    thumbs(project, scope="session", session_id="s3")
    project.monitor()

    found = project.sql("SELECT name, list(session_id ORDER BY session_id) FROM annotations GROUP BY 1")
    assert all(dict(found)[scope] == ["s1", "s2", "s3"] for scope in scopes)
    assert counts(project, "scored", "filtered_out") == {scope: [3, 1] for scope in scopes}


def test_a_cascade_follows_a_backfill_of_its_first_step_and_a_revert_of_it(project):
    def edit(keyword):
        start(project, {"cheap": KEYWORD | {"keyword": keyword}}, cheap={}, strong={"where": FAILED_CHEAP})

    start(project, cheap={})
    project.send(answer(1, "sorry"), answer(2, "A refund."))
    project.monitor(after_s=11)
    edit("sorry")
    project.cli("backfill", "cheap")
    project.monitor()
    assert judged(project, "strong") == [2]

    edit("refund")  # the first results count again, and none arrives
    project.send(answer(3, "No."), answer(4, "A refund."))
    project.monitor(after_s=11)
    project.monitor()
    assert judged(project, "strong") == [1, 2, 3]
    assert counts(project, "scored", "waiting")["strong"] == [2, 0]


def test_a_cascade_counts_each_target_by_the_chance_that_its_first_step_gave_it(project):
    cheap = {"sample": 0.25, "oversample": [{"where": "status = 'ERROR'"}]}
    later = {
        "strong": {"where": FAILED_CHEAP},
        "third": {"where": "annotations['strong'].score IS NOT NULL", "scope": "span"},
        "either": {"where": f"{FAILED_CHEAP} OR input = 'asked'"},
    }
    start(project, dict.fromkeys(("strong", "all"), KEYWORD | {"keyword": "sorry"}), cheap=cheap, all={}, **later)
    project.send(*(answer(n, "No.", status="ERROR") for n in range(1, 21)))
    project.send(*(answer(n, "sorry", input="asked") for n in range(21, 101)))
    for _ in range(3):
        project.monitor(after_s=11)

    drawn = len(judged(project, "cheap")) - 20
    totals = dict(project.sql("SELECT name, sum(weight) FROM results GROUP BY 1"))
    assert totals == dict.fromkeys(("cheap", "strong", "third"), 20 + 4 * drawn) | {"either": 100, "all": 100}
    for arguments in (["strong"], ["all", "--where", FAILED_CHEAP], ["all", "--by", "cheap"]):
        line = project.cli("report", *arguments, "--json").json[0]
        assert (line["n"], line["mean"]) == (20 + drawn, pytest.approx(4 * drawn / (20 + 4 * drawn)))


def test_a_trace_with_no_root_waits_for_it_once_in_a_cascade(project):
    start(project, cheap={}, strong={"where": FAILED_CHEAP})
    project.send(answer(1, "No.", parent_id=2))
    project.monitor(after_s=901)
    project.monitor()
    assert judged(project, "strong") == [1]


def test_a_sampled_or_paused_monitor_counts_what_a_result_brings_it(project):
    project.send(*answers(40))
    start(project, m={"where": DOWN, "sample": 0.5})
    thumbs(project, *range(1, 31))
    project.monitor(after_s=11)
    project.store.workspace.state.paused.set(True, "m")
    thumbs(project, *range(31, 41))
    project.monitor()

    scored = judged(project, "m")
    assert 5 < len(scored) < 25
    assert max(scored) <= 30
    assert counts(project, "scored", "not_sampled", "waiting") == {"m": [len(scored), 40 - len(scored), 0]}


def test_an_evaluator_that_asks_for_a_result_gets_it_and_one_that_takes_the_whole_record_does_not(project):
    project.write(
        "checks.py",
        """
        def names(annotations):
            return ",".join(annotations)
        def whole(**record):
            return "annotations" in record
        """,
    )
    evaluators = {
        "mapped": KEYWORD | {"keyword": "down", "input_mapping": {"output": "annotations.thumbs.label"}},
        "names": {"python": "checks:names"},
        "whole": {"python": "checks:whole"},
    }
    start(project, evaluators, mapped={"scope": "span"}, m={"where": DOWN, "evaluators": ["names", "whole"]})
    project.send(answer(1))
    project.monitor(after_s=11)
    assert project.sql("SELECT name, status FROM results") == [("mapped", "skipped")]

    thumbs(project, 1)
    project.monitor()
    assert project.sql("SELECT name, label, score FROM results WHERE annotator = 'code' ORDER BY 1") == [
        ("mapped", "true", 1),
        ("names", "mapped,thumbs", None),
        ("whole", "false", 0),
    ]


@pytest.mark.parametrize(
    "path",
    ["annotations.a-b.score", "$.annotations['a-b'].score", """$['annotations']["a-b"]""", "$.annotations.'a-b'"],
)
def test_the_results_that_an_input_reads_are_known_however_its_path_is_spelt(path):
    assert bind_evaluator(create_evaluator(lambda x: x), {"x": path}).annotations == {"a-b"}


def test_evaluators_that_would_set_each_other_off_are_refused(project):
    def saved(where, **mapping):
        return SavedMonitor(name="cheap", evaluator=KEYWORD | {"input_mapping": mapping}, where=where)

    start(project, strong={"where": FAILED_CHEAP})
    config = load_config(None)
    assert not config.with_saved([saved(DOWN)]).unusable
    for looping in (saved("annotations['strong'].score = 0"), saved(None, output="annotations.strong.label")):
        assert "in a cycle" in config.with_saved([looping]).unusable["cheap"]


def test_a_filter_on_the_whole_trace_waits_for_it_and_follows_a_late_span(project):
    failed_tool = "kind = 'AGENT' AND any_span(kind = 'TOOL' AND status = 'ERROR')"
    start(project, spans={"scope": "span", "where": failed_tool}, traces={"where": "trace.span_count > 1"})
    project.send(*answers(3), span(kind="TOOL", trace_id=1, parent_id=1, status="ERROR"))
    project.monitor(after_s=11)
    project.send(span(kind="TOOL", trace_id=2, parent_id=1, status="ERROR"))
    project.monitor(after_s=11)

    assert judged(project, "spans") == judged(project, "traces") == [1, 2]
    assert counts(project, "scored", "waiting") == {"spans": [2, 0], "traces": [2, 0]}
