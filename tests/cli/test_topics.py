"""Topics are found with TF-IDF here, so that nothing is downloaded. test_local_embeddings.py has the local model."""

import itertools
import json
import random
import time
from collections import Counter
from types import SimpleNamespace

import pytest

import spanjudge
from spanjudge.analysis.topics import fitting, naming
from spanjudge.storage.annotations import Annotation
from tests.judge_server import Reply, completion
from tests.otlp import span

SUBJECTS = {
    "refund": "refund money reimburse payment repay invoice",
    "parcel": "parcel delivery courier shipping tracking warehouse",
    "password": "password login account locked reset signin",
    "weather": "weather rain forecast umbrella cloudy thunder",
    "退款": "退款 银行 支付 金额 账单 退钱",
    "посылка": "посылка доставка курьер склад адрес отправка",
}
TFIDF = ("--embed", "tfidf")
_ids = itertools.count(1)


def send(project, subject, count=20, words=None, **fields):
    """Traces that ask about one subject. Returns their ids."""
    first, *others = (words or SUBJECTS[subject]).split()
    ids = [f"{next(_ids):032x}" for _ in range(count)]
    rng, joint = random.Random(f"{subject}{count}"), "" if subject == "退款" else " "
    project.send(*(span(trace_id=id, input=joint.join([first, *rng.sample(others, 3)]), **fields) for id in ids))
    return ids


def labels(project, name="topic"):
    return dict(project.sql("SELECT trace_id, label FROM results WHERE name = ? AND status = 'ok'", name))


def label_of(project, ids, name="topic"):
    (label,) = set(map(labels(project, name).get, ids))
    return label


def on_disk(project, word):
    """Whether any file has it. Parquet is compressed, so it is read."""
    import pyarrow.parquet as pq

    files = [path for path in (project.path / ".spanjudge").rglob("*") if path.is_file()]
    tables = (str(pq.read_table(path).to_pylist()) for path in files if path.suffix == ".parquet")
    return any(word.encode() in path.read_bytes() for path in files) or any(word in table for table in tables)


def test_traces_in_any_script_are_grouped_named_and_can_be_filtered(project, monkeypatch):
    monkeypatch.setattr(fitting, "SAMPLE", 100)
    monkeypatch.setattr(fitting, "MOST_GROUPS", 3)
    monkeypatch.setattr(fitting, "can_embed_locally", lambda: False)
    yesterday_ns = time.time_ns() - 86_400 * 10**9
    sent = {each: send(project, each, start_ns=yesterday_ns if each == "refund" else None) for each in SUBJECTS}
    thumbs = [(id, 0) for id in sent["refund"][:3]] + [(id, 1) for id in (sent["refund"][3], *sent["parcel"])]
    project.store.annotate(
        [Annotation(name="thumbs", scope="trace", trace_id=id, score=score, annotator="human") for id, score in thumbs]
    )

    ran = project.cli("topics", "--json")

    found, rows = ran.json, {row["topic"]: row for row in ran.json["topics"]}
    assert (found["embedder"], found["traces"], found["fit"]["sampled"]) == ("tfidf", 120, 100)
    assert "pip install fastembed" in ran.err
    assert [subject in label_of(project, ids) for subject, ids in sent.items()] == [True] * 6
    assert len({row["group"] for row in rows.values()}) == 3
    refund = rows[label_of(project, sent["refund"])]
    assert (refund["traces"], refund["trend"][0], refund["scores"]["thumbs"]["mean"]) == (20, 20, 0.25)
    assert set(project.store.traces(refund["where"]).trace_id) == set(sent["refund"])
    assert project.sql("SELECT DISTINCT scope, annotator, score FROM results WHERE name = 'topic'") == [
        ("trace", "code", None)
    ]
    assert refund["topic"] in project.cli("topics", "--show").out
    assert list(spanjudge.topics(show=True, since="1h").traces) == [20] * 5


def test_a_few_questions_that_are_asked_again_and_again_are_each_a_topic(project):
    questions = ["Where is order {}?", "Reset my password", "Cancel the subscription"]
    project.send(*(span(input=question.format(number)) for question in questions for number in range(10)))

    project.cli("topics", *TFIDF)

    assert list(Counter(labels(project).values()).values()) == [10, 10, 10]


def test_a_monitor_assigns_new_traces_and_a_refit_keeps_names_and_finds_what_was_new(project):
    project.configure("""
        evaluators: {topic: {use: topic}}
        monitors: {topics: {scope: trace, evaluators: [topic]}}
    """)
    old = {subject: send(project, subject) for subject in ("refund", "parcel", "password")}
    project.cli("topics", *TFIDF)
    names = {subject: label_of(project, ids) for subject, ids in old.items()}
    project.monitor()
    more, novel = send(project, "refund", 30), send(project, "weather")

    project.monitor(after_s=600)

    assert (label_of(project, more), label_of(project, novel)) == (names["refund"], "new")
    assert project.cli("topics", *TFIDF, "--json").json["fit"]["kept_names"] == 3
    assert {subject: label_of(project, ids) for subject, ids in old.items()} == names
    assert "weather" in label_of(project, novel)
    assert (project.ledger()["scored"], project.ledger()["waiting"]) == (50, 0)


def test_a_topic_does_not_inherit_a_name_of_words_that_it_never_uses():
    earlier = SimpleNamespace(label="refund, money", named_by="words")

    assert naming.kept(earlier, {"money": ["a"], "parcel": ["b"]}, None).text == "refund, money"
    assert naming.kept(earlier, {"parcel": ["b"]}, None) is None


def test_a_name_made_of_a_users_words_goes_with_their_traces(project):
    theirs = send(project, "parcel", 12, "zorblax " + SUBJECTS["parcel"], attributes={"user.id": "ann"})
    others = send(project, "parcel", 5, "parcel courier shipping tracking zorb")
    refunds = send(project, "refund") + send(project, "refund", 3, attributes={"user.id": "ann"})
    send(project, "password")
    project.cli("topics", *TFIDF)
    refund = label_of(project, refunds)
    named = label_of(project, theirs + others)
    assert "zorblax" in named
    late = Annotation(name="topic", scope="trace", trace_id=others[0], label=named, annotator="code")

    project.cli("delete", "--where", "user_id = 'ann'", "--yes")

    assert label_of(project, others).startswith("topic ")
    assert label_of(project, refunds[:20]) == refund
    assert not on_disk(project, "zorblax")
    assert not on_disk(project, theirs[0])
    project.store.annotate([late])  # as from a monitor that was at work during the erasure
    assert label_of(project, others).startswith("topic ")
    project.cli("topics", *TFIDF)
    assert "parcel" in label_of(project, others)


def test_examples_expire_with_their_spans_and_names_with_their_annotations(project):
    from spanjudge.privacy.policy import Policy
    from spanjudge.privacy.retention import Retention
    from spanjudge.storage.topics import TopicStore

    send(project, "refund"), send(project, "parcel")
    project.cli("topics", *TFIDF)
    folder, policy = project.store.folder, Policy(spans_s=3_600, annotations_s=86_400)

    def left(after_s):
        project.skew_s += after_s
        Retention(folder).apply(policy)
        _, topics, examples = TopicStore(folder.path).read("topic")
        return len(topics), len(examples)

    assert left(7_200) == (2, 0)
    assert left(2 * 86_400) == (0, 0)
    assert b"refund" not in (folder.path / "topics.db").read_bytes()


def test_a_judge_embeds_and_names_redacted_text_within_the_budget(project, judge):
    refunds = send(project, "refund", words="ann@example.com " + SUBJECTS["refund"])
    weather = send(project, "weather")
    settings = f"""
        judges: {{default: {{model: chat, base_url: "{judge.url}"}}, vectors: {{model: e, base_url: "{judge.url}"}}}}
        redact: {{rules: [email], before: judge}}
        evaluators: {{topic: {{use: topic, judge: vectors}}}}
        monitors: {{topics: {{scope: trace, evaluators: [topic]}}}}
    """

    def respond(request):
        if "input" not in request.body:
            return completion(json.dumps({"name": "Weather" if "weather" in request.prompt else "Refunds"}))
        rows = ([float("weather" in text), float("weather" not in text)] for text in request.body["input"])
        return Reply({"data": [{"embedding": row} for row in rows], "usage": {"prompt_tokens": 9}})

    judge.respond = respond
    project.configure(settings + "    budget: {calls_per_day: 2}")
    ran = project.cli("topics", "--embed", "vectors", "--judge", "default")

    assert judge.calls == 2
    assert "1 of the topics are named by their words" in ran.err
    assert "budget" in project.cli("topics", code=1).err
    project.configure(settings)
    project.cli("topics", "--judge", "default")
    assert (label_of(project, refunds), label_of(project, weather)) == ("Refunds", "Weather")
    project.monitor()
    late = send(project, "weather", 1)
    project.monitor(after_s=600)
    assert project.sql("SELECT label, annotator FROM results WHERE trace_id = ?", *late) == [("Weather", "code")]
    assert "ann@" not in json.dumps([request.body for request in judge.requests])


def test_an_evaluators_failures_are_grouped_by_their_explanations(project):
    project.configure("""
        evaluators:
          grounded: {use: word_overlap, input_mapping: {reference: input}}
          topic: {use: topic, of: grounded}
        monitors:
          m: {scope: trace, evaluators: [grounded]}
          why: {scope: trace, where: "annotations['grounded'].label = 'ungrounded'", evaluators: [topic]}
    """)
    failed = [send(project, "password", 10, output=SUBJECTS[subject]) for subject in ("refund", "weather")]
    send(project, "password", 10, "password login account locked", output="password login account locked today")
    project.cli("backfill", "m")
    project.cli("topics", *TFIDF)

    project.cli("topics", "--of", "grounded", *TFIDF)

    assert labels(project).keys() == {*failed[0], *failed[1]}
    assert label_of(project, failed[0]) != label_of(project, failed[1])
    project.monitor()
    late = send(project, "password", 1, output=SUBJECTS["weather"])
    project.monitor(after_s=600)
    project.monitor(after_s=600)
    assert label_of(project, late) == label_of(project, failed[1])
    assert "did you mean 'grounded'" in project.cli("topics", "--of", "gronded", code=2).err
    assert "other results named" in project.cli("topics", "--name", "grounded", code=2).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "at least 10 traces with an input, and 4 have one"),
        (("--show",), "there are no topics named 'topic'"),
        (("--embed", "tfdif"), "did you mean 'tfidf'"),
        (("--name", "it's"), "letters, digits"),
    ],
)
def test_it_says_what_it_needs(project, arguments, message):
    send(project, "refund", 4)

    assert message in project.cli("topics", *arguments, code=2).err
