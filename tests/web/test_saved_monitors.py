"""Monitors that are saved on the server: their revisions, rules and alerts."""

import json
from urllib.request import urlopen

import pytest

from spanjudge.config import load_config
from spanjudge.errors import UsageError
from spanjudge.scheduler.saved import SavedMonitor, write_saved
from spanjudge.web.pages.changes import MAX_COMPARED, marked
from tests.web.site import unique

KEYWORD = {"use": "contains_keyword", "keyword": "yes"}


def test_no_edit_overwrites_one_that_its_sender_has_not_read(site):
    name = unique("shared")
    path, blind = f"/v1/monitors/{name}", {"name": name, "evaluator": KEYWORD}
    first = site.post("/v1/monitors", blind, status=201)
    second = site.call("PUT", path, blind | {"sample": 0.5})

    assert "someone has changed" in site.call("PUT", path, first | {"live": True}, status=409)["detail"]
    assert "`revision`" in site.call("PUT", path, blind, status=409)["detail"]
    site.call("DELETE", path, revision=first["revision"], status=409)
    assert site.call("PUT", path, blind | {"sample": 0.5}) == second == site.get(path)["saved"]

    site.call("DELETE", path, revision=second["revision"], status=204)
    site.call("PUT", path, second, status=404)
    site.post("/v1/monitors", blind | {"sample": 0.1}, status=201)
    site.call("PUT", path, first, status=409)


@pytest.mark.parametrize(
    ("settings", "status", "message"),
    [
        ({"alerts": [{"lag": "5m", "webhook": "http://127.0.0.1/x"}]}, 400, "there is no webhook"),
        ({"alerts": [{"lag": "5m", "webhook_env": "HOME"}]}, 400, "alert 1: webhook_env: unknown key"),
        ({"alerts": [{"lag": "5m", "monitor": "refunds"}]}, 400, "unknown key"),
        ({"alerts": [{}]}, 400, "exactly one of"),
        ({"sample": 0, "oversample": [{"where": "true"}]}, 422, "oversample needs a sample above 0"),
        ({"sample": 0.1, "oversample": [{"where": "annotations['m'].score = 1"}]}, 400, "cycle"),
        ({"name": "1 judge"}, 422, "name: use up to 64 letters"),
        ({"sample": 2}, 422, "sample: should be less than or equal to 1"),
    ],
)
def test_bad_settings_are_refused_in_plain_words(site, settings, status, message):
    refusal = site.post("/v1/monitors", {"name": "m", "evaluator": KEYWORD} | settings, status=status)

    assert message in refusal["detail"]


@pytest.mark.slow
def test_an_alert_on_feedback_is_listed_beside_those_on_monitors(project):
    project.configure("alerts: {unhappy: {monitor: thumbs, threshold: 0.8}}")
    server = project.serve()

    (alert,) = json.loads(urlopen(f"{server.url}/v1/alerts").read())["data"]

    assert (alert["alert"], alert["monitor"]) == ("unhappy", "thumbs")
    assert 'href="/explain?monitor=thumbs"' in urlopen(f"{server.url}/monitors").read().decode()


def test_the_configs_alerts_may_watch_a_saved_monitor_and_no_rule_may_read_a_sampled_one(tmp_path):
    (path := tmp_path / "spanjudge.yaml").write_text("alerts: {late: {monitor: first, evaluator: first, lag: 5m}}")
    first = SavedMonitor(name="first", evaluator=KEYWORD, sample=0.5, live=True, alerts=[{"lag": "1h"}])
    rule = {"where": "annotations['first'].score = 0"}
    write_saved(tmp_path, [first, SavedMonitor(name="second", evaluator=KEYWORD, sample=0.5, oversample=[rule])])

    config = load_config(path, tmp_path)

    assert list(config.alerts) == ["late", "first/lag"]
    assert "a rule cannot read 'first'" in config.unusable["second"]
    assert list(config.with_saved([first.model_copy(update={"live": False})]).alerts) == ["late"]
    with pytest.raises(UsageError, match=r"alerts\.late\.monitor: there is no monitor 'first'"):
        config.with_saved([])


@pytest.mark.parametrize("words", [3, MAX_COMPARED * 2])
def test_both_texts_can_be_read_back_from_their_marked_difference(words):
    before, after = "Same.\n" + "old " * words + "end\n\n", "Same.\n  new " + "old " * words
    pieces = list(marked(before, after))

    assert "".join(text for kind, text in pieces if kind != "added") == before
    assert "".join(text for kind, text in pieces if kind != "removed") == after
    assert pieces[0] == ("same", "Same.\n")
