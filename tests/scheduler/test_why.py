import uuid

import pytest

from spanjudge.storage.annotations import Annotation
from tests.judge_server import error
from tests.otlp import span
from tests.scheduler.configs import GROUNDED, answer, answers, configure


def why(project, id):
    (explanation,) = project.cli("why", id, "--json").json
    return explanation["stage"], explanation["cause"]


def test_every_stage_names_its_cause(project):
    project.send(answer(100))
    configure(project, where="kind = 'AGENT'", sample=0.5)
    project.monitor()
    project.send(*answers(10), span(span_id=0xAB), *(answer(n, output=None) for n in range(11, 21)))
    project.monitor()
    project.send(*answers(10, first=21))

    causes = dict(why(project, f"{trace:032x}") for trace in (100, *range(1, 31)))
    assert "before this monitor" in causes.pop("not_seen")
    assert "not in the 50% sample" in causes.pop("not_sampled")
    assert "output" in causes.pop("skipped")
    assert "no server is running" in causes.pop("waiting")
    assert list(causes) == ["scored"]
    assert why(project, "00000000000000AB") == ("filtered_out", "it does not match the filter: kind = 'AGENT'")


def test_a_waiting_trace_says_what_it_waits_for(project):
    configure(project, scope="trace", quiet="1m")
    project.monitor()
    project.send(span(trace_id=1, parent_id=1, session_id="chat"))

    with project.store.folder.lock("server"):
        project.monitor()
        assert "quiet for 60 s" in why(project, "chat")[1]
        project.monitor(after_s=61)
        assert "root span has not arrived" in why(project, "chat")[1]


def test_a_persons_label_is_shown_beside_the_result_that_it_replaces(project):
    configure(project, scope="trace")
    project.send(answer(1, "a refund"), answer(2, "a refund"))
    project.cli("backfill", "m")
    project.store.annotate([Annotation(name="e", scope="trace", trace_id=f"{1:032x}", annotator="human", score=0)])

    assert "label true: found 'refund' (a person gave it score 0.0," in why(project, f"{1:032x}")[1]
    assert "person" not in why(project, f"{2:032x}")[1]


def test_a_failure_says_whether_it_will_be_tried_again(project, judge):
    configure(project, GROUNDED, judge=judge)
    judge.respond = lambda request: error(500, retry_after=0) if "POISON" in request.prompt else None
    project.monitor()
    project.send(answer(1, "POISON"), answer(2, None, status="ERROR"), answer(3))
    project.monitor()

    assert why(project, f"{1:032x}")[1].endswith("it will be tried again")
    assert why(project, f"{2:032x}")[1].endswith("ended in an error")


def test_an_unknown_id_is_an_error(project):
    assert "no stored trace" in project.cli("why", "nothing", code=1).err


def test_a_filter_that_matches_nothing_is_pointed_out(project):
    configure(project, where="project = 'typo'")
    project.monitor()
    project.send(span())

    assert "the filter has matched nothing" in project.cli("status").out


@pytest.mark.parametrize("session_id", ["chat", "ab" * 8, "ab" * 16, str(uuid.UUID(int=7))])
def test_a_session_is_found_even_if_its_id_looks_like_a_spans_or_a_traces(project, session_id):
    configure(project)
    project.send(span(trace_id=1, session_id=session_id), span(trace_id=2))

    assert [each["trace_id"] for each in project.cli("why", session_id, "--json").json] == [f"{1:032x}"]
