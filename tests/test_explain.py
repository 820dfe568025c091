import time

import numpy as np
import pytest

import spanjudge
from spanjudge.storage.annotations import Annotation
from tests.otlp import span

CONFIG = """
    evaluators: {right: {use: contains_keyword, keyword: Right}}
    monitors: {m: {scope: SCOPE, evaluators: [right]}}
"""
N, HOUR_NS = 1_200, 3_600 * 10**9


class Traffic:
    """Two hours of traces. The tenant is in the root's JSON, the tool has its own span, and the region is a decoy."""

    def __init__(self, seed=1):
        self.rng = rng = np.random.default_rng(seed)
        self.late = np.arange(N) >= N / 2
        self.tenant = rng.choice(["acme", "o'neil", "globex"], N)
        self.region = np.where(rng.random(N) < 0.7, np.char.add("r-", self.tenant), "r-other")
        self.tool = rng.choice(["search", "refund", "weather"], N)
        self.release = np.full(N, "1.0")
        self.latency_ms = rng.integers(100, 2_000, N)
        self.session = np.arange(N)
        self.tools_fail = False
        self.began_ns = time.time_ns() - 3 * HOUR_NS

    def store(self, project, failing, scope="trace", *, failed=None):
        failed = self.rng.random(N) < np.where(failing, 0.6, 0.04) if failed is None else failed
        for release in np.unique(self.release):
            spans = [
                each for row in np.flatnonzero(self.release == release) for each in self._spans(int(row), failed[row])
            ]
            project.send(*spans, resource={"service.version": str(release)})
        project.configure(CONFIG.replace("SCOPE", scope))
        project.cli("backfill", "m")
        return failed

    def _spans(self, row, failed):
        start_ns, answer = self.began_ns + row * 2 * HOUR_NS // N, "Wrong" if failed else "Right"
        attributes = {"metadata": f'{{"tenant": "{self.tenant[row]}"}}', "region": str(self.region[row])}
        attributes |= {"app.context": f'{{"trial": {{"arm": {row % 2}}}}}'}
        attributes |= {"app.answer": answer, "ticket.id": row // 2 + 10_000 * int(failed)}
        attributes |= {"mastra.model_chunk.output": f'{{"text": "{answer}!"}}'}  # content that no column repeats
        common = {"trace_id": row + 1, "start_ns": start_ns, "session_id": f"s{self.session[row]}"}
        end_ns = start_ns + int(self.latency_ms[row]) * 10**6
        yield span("agent", kind="AGENT", span_id=1, output=answer, attributes=attributes, end_ns=end_ns, **common)
        tool = {"attributes": {"tool.name": str(self.tool[row])}}
        if failed and self.tools_fail:
            tool = {"attributes": {**tool["attributes"], "error.type": "Timeout"}, "status": "ERROR"}
        yield span(str(self.tool[row]), kind="TOOL", parent_id=1, **tool, **common)


def opened_by(project, finding):
    rows = np.zeros(N, bool)
    rows[[int(id, 16) - 1 for id in project.store.traces(finding["where"]).trace_id]] = True
    return rows


@pytest.mark.parametrize("scope", ["trace", "span", "session"])
def test_it_finds_when_a_slice_across_spans_got_worse_and_its_filter_opens_it(project, scope):
    traffic = Traffic()
    cause = (traffic.tenant == "o'neil") & (traffic.tool == "refund")
    failed = traffic.store(project, cause & traffic.late, scope)

    found = project.cli("explain", "m", "--json").json

    (finding,) = found["findings"]  # not the region again, nor the answer or the id that give the failure away
    assert (opened_by(project, finding) == cause).all()
    at_ns = np.datetime64(found["change"]["at"].rstrip("Z"), "ns").astype(int)
    assert abs(at_ns - traffic.began_ns - HOUR_NS) < HOUR_NS / 10
    since = traffic.began_ns + np.arange(N) * 2 * HOUR_NS // N >= at_ns
    assert found["change"]["after"] == pytest.approx(1 - failed[since].mean())
    assert (finding["kind"], finding["n"]) == ("rate", (cause & since).sum())
    assert finding["low"] < finding["mean"] == pytest.approx(1 - failed[cause & since].mean())
    assert finding["share"] > 0.7


def test_a_bad_slice_that_grew_is_told_from_one_that_got_worse(project):
    traffic = Traffic()
    traffic.tool = np.where(traffic.rng.random(N) < np.where(traffic.late, 0.35, 0.05), "refund", "search")
    traffic.store(project, traffic.tool == "refund")

    (finding,) = spanjudge.explain("m")["findings"]

    assert (finding["kind"], (opened_by(project, finding) == (traffic.tool == "refund")).all()) == ("mix", True)


def test_without_a_change_it_says_where_failures_concentrate(project):
    traffic = Traffic()
    slow = traffic.latency_ms >= 1_700
    failed = traffic.store(project, slow)

    found = spanjudge.explain("m")

    (finding,) = found["findings"]
    opened = opened_by(project, finding)
    assert (found["change"], (opened & slow).sum() / (opened | slow).sum() > 0.85) == (None, True)
    assert finding["share"] == pytest.approx(failed[opened].sum() / failed.sum())
    assert "associations" in project.cli("explain", "m").out


def test_two_releases_that_run_side_by_side_are_compared(project):
    traffic = Traffic()
    traffic.release = traffic.rng.choice(["1.0", "2.0"], N)
    cause = (traffic.release == "2.0") & (traffic.tenant == "acme")
    failed = traffic.store(project, cause)

    found = spanjudge.explain("m", between="release=1.0,2.0")

    assert found["change"]["after"] == pytest.approx(1 - failed[traffic.release == "2.0"].mean())
    assert (opened_by(project, found["findings"][0]) == cause).all()
    assert "did you mean '2.0'" in project.cli("explain", "m", "--between", "release=1.0,2.00", code=2).err
    assert spanjudge.explain("m", between="app.context.trial.arm=0,1")["n"] == N
    assert "'colour'" in project.cli("explain", "m", "--between", "colour=a,b", code=2).err


def test_a_findings_filter_opens_only_the_traffic_that_was_explained(project):
    traffic = Traffic()
    traffic.store(project, traffic.tool == "refund")
    own = """where: "attributes['metadata'].tenant <> 'acme' -- not ours", scope: trace"""
    project.configure(CONFIG.replace("scope: SCOPE", own))
    project.cli("backfill", "m")

    (finding,) = spanjudge.explain("m", where="attributes['region'] = 'r-other'")["findings"]

    explained = (traffic.tenant != "acme") & (traffic.region == "r-other") & (traffic.tool == "refund")
    assert ((opened_by(project, finding) == explained).all(), finding["n"]) == (True, explained.sum())


def test_a_bad_release_that_was_replaced_is_given_with_its_own_mean(project):
    traffic = Traffic()
    traffic.release = np.where(traffic.late & (np.arange(N) != N - 5), "2.0", "1.0")  # with one straggler
    failed = traffic.store(project, traffic.release == "1.0")

    (finding,) = spanjudge.explain("m")["findings"]

    assert finding["mean"] == pytest.approx(1 - failed[~traffic.late].mean(), abs=0.01)
    assert "the mean was 0.4" in finding["summary"]


def test_tool_errors_are_explained_by_the_tool_and_not_by_there_being_an_error(project):
    traffic = Traffic()
    traffic.tools_fail = True
    traffic.store(project, traffic.tool == "refund")
    project.configure(CONFIG.replace("SCOPE", "trace").replace("contains_keyword, keyword: Right", "no_tool_errors"))
    project.cli("backfill", "m")

    assert "'refund'" in spanjudge.explain("m")["findings"][0]["where"]


def test_sessions_that_fail_as_a_whole_are_no_finding(project):
    traffic = Traffic()
    traffic.session = np.arange(N) // 20
    traffic.region = np.char.add("r", (traffic.session % 30).astype(str))
    traffic.store(project, None, failed=(traffic.rng.random(N // 20) < 0.1)[traffic.session])

    found = spanjudge.explain("m")

    assert (found["change"], found["findings"]) == (None, [])


def test_topics_that_were_not_assigned_lately_are_no_change(project):
    traffic = Traffic()
    hard = traffic.rng.random(N) < 0.1
    failed = (traffic.rng.random(N) < np.where(hard, 0.9, 0.04)) & ~(traffic.late & (traffic.rng.random(N) < 0.3))
    traffic.store(project, None, failed=failed)
    unlabelled = spanjudge.explain("m")["change"]
    topic = {"name": "topic", "scope": "trace", "annotator": "code"}
    rows = np.flatnonzero(~traffic.late)
    project.store.annotate([Annotation(**topic, trace_id=f"{row + 1:032x}", label=f"t{hard[row]}") for row in rows])

    found = spanjudge.explain("m")

    assert (unlabelled, found["change"]) == (None, None)
    assert "annotations['topic']" in found["findings"][0]["where"]


def test_feedback_is_named_only_for_what_nothing_else_explains(project):
    traffic = Traffic()
    cause = traffic.tenant == "acme"
    failed = traffic.store(project, cause)
    thumbs = {"name": "thumbs", "scope": "trace", "annotator": "human", "label": "down"}
    project.store.annotate([Annotation(**thumbs, trace_id=f"{row + 1:032x}") for row in np.flatnonzero(failed)])

    first, *others = spanjudge.explain("m")["findings"]

    assert (opened_by(project, first) == cause).all()
    assert "annotations['thumbs']" in others[0]["where"]


def test_feedback_can_be_explained_in_place_of_a_monitor(project):
    traffic = Traffic()
    cause = traffic.tool == "weather"
    failed = traffic.store(project, cause)
    thumbs = {"name": "thumbs", "scope": "trace", "annotator": "human"}
    project.store.annotate(
        [Annotation(**thumbs, trace_id=f"{row + 1:032x}", label="down" if failed[row] else "up") for row in range(N)]
    )

    (finding,) = spanjudge.explain("thumbs")["findings"]

    assert (opened_by(project, finding) == cause).all()
    assert spanjudge.explain("thumbs", label="Down")["findings"][0]["mean"] == pytest.approx(1 - finding["mean"])


def test_it_says_what_it_needs(project):
    project.configure(CONFIG.replace("SCOPE", "trace"))
    project.send(span(output="Right"))
    project.cli("backfill", "m")

    assert "at least 30 results, and right has 1" in project.cli("explain", "m", code=1).err
    assert "name one evaluator of m: right" in project.cli("explain", "m", "rigth", code=2).err
    assert "release=1.0,2.0" in project.cli("explain", "m", "--between", "release", code=2).err
