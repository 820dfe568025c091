import json
from pathlib import Path
from urllib.parse import quote, quote_plus, unquote, unquote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spanjudge.collector.checking import check
from spanjudge.privacy.policy import Redaction
from spanjudge.privacy.redaction import redacted, redactor
from spanjudge.storage.annotations import Annotation
from tests.otlp import log_record, request, span
from tests.scheduler.configs import GROUNDED, answer, configure
from tests.search import files_with
from tests.server import eventually

EMAIL, CARD, KEY = "ann.lee+x@mail.example.org", "4111111111111111", "sk-proj-" + "aB3_" * 8
PHONE, IBAN = "+44 20 7946 0958", "DE89 3704 0044 0532 0130 00"
SECRETS = {"email": EMAIL, "card": "4111 1111 1111 1111", "api_key": KEY, "phone": PHONE, "iban": IBAN}
ALL_RULES = "redact: {rules: [email, card, api_key]}"

redact = redactor(Redaction(("email", "card", "api_key", "phone", "iban")))


@pytest.mark.parametrize(
    ("rule", "secret"),
    [
        *(("email", email) for email in (EMAIL, "o'brien@example.ie", "JOSÉ@exämple.de")),
        *(("card", card) for card in (CARD, "4111 1111 1111 1111", "5555-5555-5555-4444", "3782 822463 10005")),
        ("card", "6011 0000 0000 0000 001"),
        *(("api_key", key) for key in (KEY, "ghp_" + "a1" * 18, "AKIA" + "A2" * 8, "AIza" + "b" * 35)),
        *(("api_key", key) for key in ("eyJhbGc.eyJzdWI.c2ln", "Bearer " + "t0" * 12, "sk_live_" + "x" * 24)),
        *(("iban", iban) for iban in (IBAN, "GB82WEST12345698765432", "fr14 2004 1010 0505 0001 3m02 606")),
        *(("phone", phone) for phone in (PHONE, "+14155552671", "+1 (415) 555-2671", "415-555-2671", "415.555.2671")),
        *(("phone", phone) for phone in ("020 7946 0958", "06.12.34.56.78", "090-1234-5678", "138 1234 5678")),
    ],
)
def test_a_match_is_replaced_and_the_text_around_it_kept(rule, secret):
    assert redact(f"see 2027 {secret} 12/29, or ({secret}).") == "see 2027 {0} 12/29, or ({0}).".format(
        f"[REDACTED:{rule}]"
    )


@pytest.mark.parametrize(
    "text",
    [
        "4111111111111112",
        "0.4111111111111111",
        f"ab{CARD}cd",
        "1798872410000006",
        "react@18.2.0",
        "@user.name",
        "task-management-for-everyone",
        '{"a": "\\u00e9\\n",  "b": 1.0}',
        "C:\\new\\",
        "order 4155552671, 13812345678, ORD-415-555-2671, 112-1234567-1234567 and 123-456-7890",
        "2027-01-02T10:00:00+0100, 01-02-2027 10:30, 01.02.2027 10:30:15 and +2027-01-02 10:00",
        "+1798872410, +23456789.50, 1e+234567890, 0.1234567890 and 1 234 567 890",
        "192.168.100.1000, 02134-1234, ISBN 0-306-40615-2, 550e8400-e29b-41d4-a716-446655440000",
        "DE89370400440532013001, de8937040044053201300012345678ab and XX89370400440532013000",
        "the hotel is 4155552671, my phone broke on 2027-01-02",
        "100% of a%20b",
    ],
)
def test_what_only_looks_sensitive_is_left_as_it_was(text):
    assert redact(text) == text


@pytest.mark.parametrize("rule", SECRETS)
@pytest.mark.parametrize(
    "around",
    [
        "我的订单还没有到请发到{}并尽快给我退款.谢谢",
        "連絡は{}までお願いします",
        "메일은{}으로",
        "ส่งไปที่{}ด้วย",
        "to {} now",
    ],
)
def test_only_the_match_goes_from_unspaced_url_encoded_and_escaped_text(rule, around):
    text, hidden = around.format(SECRETS[rule]), around.format(f"[REDACTED:{rule}]")

    assert redact(text) == hidden
    assert unquote(redact(f"https://example.org/?q={quote(text)}&n=1")) == f"https://example.org/?q={hidden}&n=1"
    assert unquote(unquote(redact(quote(quote(text))))) == hidden
    assert json.loads(json.loads(redact(json.dumps(json.dumps({"q": text}))))) == {"q": hidden}
    assert json.loads(redact(json.dumps([text])[:-1]) + "]") == [hidden]  # cut short
    assert unquote_plus(redact(quote_plus(text))).endswith(hidden.removeprefix("to "))  # a mailbox may have a +


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ("My phone number is 4155552671.", "My phone number is [REDACTED:phone]."),
        ("我的手机号是13812345678请回电", "我的手机号是[REDACTED:phone]请回电"),
        ("カードは４１１１１１１１１１１１１１１１です", "カードは[REDACTED:card]です"),
        ("?email=a%40example.com", "?email=[REDACTED:email]"),
        ("(415) 555-2671", "[REDACTED:phone]"),
        ("a%b@example.com 用户@例子.中国", "[REDACTED:email] [REDACTED:email]"),
    ],
)
def test_other_spellings_are_found(text, hidden):
    assert redact(text) == hidden


def test_redacting_twice_changes_nothing():
    own = redactor(Redaction(("email",), (("words", r"[a-p]{5,}"),)))
    once = own(f"{EMAIL} [REDACTED:id:{'a' * 24}] hidden")

    assert own(once) == once == f"[REDACTED:email] [REDACTED:id:{'a' * 24}] [REDACTED:words]"


@given(st.text(), st.sampled_from([EMAIL, CARD, KEY]), st.sampled_from('\n\t"\\ '), st.integers(1, 3), st.booleans())
def test_json_stays_json_and_no_escape_hides_a_match(noise, secret, gap, depth, every_letter_escaped):
    written = "".join(f"\\u{ord(letter):04x}" for letter in secret) if every_letter_escaped else secret
    text = json.dumps({"noise": noise, "text": f"{gap}<>{gap}"}).replace(
        f"{json.dumps(gap)[1:-1]}<>", json.dumps(gap)[1:-1] + written
    )
    for _ in range(depth - 1):
        text = json.dumps([text])

    hidden = json.loads(redact(text))
    for _ in range(depth - 1):
        hidden = json.loads(hidden[0])
    assert hidden["text"] in [f"{gap}[REDACTED:{rule}]{gap}" for rule in ("email", "card", "api_key")]


def test_numbers_keys_and_json_that_was_cut_short_are_redacted_too():
    assert json.loads(redact(f'{{"{EMAIL}": {CARD}, "half": "\\ud83d {EMAIL}"}}').encode()) == {
        "[REDACTED:email]": "[REDACTED:card]",
        "half": "\ud83d [REDACTED:email]",
    }
    assert redact(f'{{"a": "\\n{CARD}\\nann\\u0040example.org\\n') == '{"a": "\\n[REDACTED:card]\\n[REDACTED:email]\\n'


@pytest.mark.parametrize("key", ["phone", "user.phone_number", "homePhone", "phones", "电话"])
@pytest.mark.parametrize("value", ["4155552671", 4155552671, ["4155552671", 4155552671]])
def test_bare_digits_are_a_phone_number_under_a_key_that_says_so(key, value):
    data = {key: value, "order": "4155552672", "iPhone": 4155552673}
    expected = data | {key: ["[REDACTED:phone]"] * 2 if isinstance(value, list) else "[REDACTED:phone]"}

    assert redacted(data, redact) == json.loads(redact(json.dumps(data))) == expected


def test_attribute_names_are_masked_by_the_rules_but_not_by_own_patterns(project):
    project.configure("redact: {rules: [email], patterns: {dotted: '[a-z]+[.]value'}}")
    attributes = {"seen:ann@example.org": 1, "seen:bob@example.org": 2}
    Path("in.pb").write_bytes(request(span(input="Hello", attributes=attributes)))
    project.cli("import", "in.pb")

    assert files_with(project.store.folder.path, "example.org") == set()
    ((text, stored, otel),) = project.sql("SELECT input, attributes, otel FROM spans")
    assert (text, stored["seen:[REDACTED:email]"]) == ("Hello", 2)
    assert otel["overwritten_attributes"] == [["seen:[REDACTED:email]", 1]]


def test_own_patterns_see_each_json_value_on_its_own():
    own = redactor(Redaction((), (("staff", r"^E\d+$"), ("rest", r"note:.*"))))

    assert json.loads(own('{"id": "E17", "a": "note: x", "b": 1}')) == {
        "id": "[REDACTED:staff]",
        "a": "[REDACTED:rest]",
        "b": 1,
    }


@pytest.mark.parametrize(
    "piece",
    [
        "a",
        "a@",
        "@a.",
        "a.",
        "4",
        "4112 ",
        "\\",
        "eyJ-",
        "eyJa.",
        "sk-x ",
        "[",
        '"',
        "Bearer ",
        "%25",
        "字.",
        "@字",
        "+2 ",
        "(",
        "tel 0 ",
        "DE89 ",
    ],
)
def test_hostile_text_is_got_through(piece):
    """At this length, quadratic time would run into the suite's time limit."""
    text = piece * (200_000 // len(piece))

    assert redact(f"{text} {EMAIL}").endswith(" [REDACTED:email]")


def test_any_writer_redacts_every_table_and_leaves_nothing_raw_in_the_folder(project):
    project.configure(ALL_RULES)
    attributes = {"card": int(CARD), "map": {EMAIL: KEY}}
    Path("in.pb").write_bytes(request(span(input=f"I am {EMAIL}", attributes=attributes, session_id=EMAIL)))
    project.cli("import", "in.pb")
    Path("spanjudge.yaml").unlink()
    project.send_logs(log_record(body={"content": EMAIL}, trace_id=1, span_id=1))
    outside = Annotation(
        name="n", scope="trace", trace_id="t", annotator="human", explanation=EMAIL, metadata={"k": KEY}
    )
    project.store.annotate([outside])

    assert files_with(project.store.folder.path, EMAIL, CARD, KEY) == set()
    assert project.sql("SELECT input, session_id[:13] FROM spans") == [("I am [REDACTED:email]", "[REDACTED:id:")]
    assert project.sql("SELECT metadata FROM annotations") == [({"k": "[REDACTED:api_key]"},)]


def test_a_server_with_no_config_keeps_the_rules_until_a_config_ends_them(project):
    project.configure(ALL_RULES + "\nretention: {spans: 1ms}")
    Path("in.pb").write_bytes(request(span()))
    project.cli("import", "in.pb")
    Path("spanjudge.yaml").rename("other.yaml")
    server = project.serve()
    server.export(request(span(input=EMAIL)))

    assert "redact rules still apply" in server.log
    assert "no longer deleted" in server.log
    eventually(lambda: not files_with(project.store.folder.path, EMAIL))
    project.configure(f"monitors: {{m: {{evaluators: [{EMAIL}]}}}}")
    eventually(lambda: "[REDACTED:email]" in server.log)
    assert EMAIL not in server.log
    project.write("weaker.yaml", "redact: {rules: [card]}")
    assert "other redact rules" in project.cli("import", "in.pb", "--config", "weaker.yaml", code=2).err
    project.configure("redact: {rules: []}")
    eventually(lambda: "reloaded" in server.log)
    server.export(request(span(input=EMAIL)))
    assert project.sql("SELECT input FROM spans ORDER BY seq") == [("[REDACTED:email]",), (EMAIL,)]


def test_rules_for_judges_leave_the_tables_alone_and_show_in_previews(project, judge):
    configure(project, GROUNDED, judge=judge)
    config = json.loads(Path("spanjudge.yaml").read_text())
    project.configure(json.dumps(config | {"redact": {"rules": ["email"], "before": "judge"}}))
    Path("in.pb").write_bytes(request(answer(1, f"Ask {EMAIL}", documents=[EMAIL])))
    project.cli("import", "in.pb")
    project.cli("backfill", "m")

    for seen in (judge.requests[0].prompt, project.cli("preview", "m", "--json").out):
        assert "Ask [REDACTED:email]" in seen
        assert EMAIL not in seen
    assert project.sql("SELECT output FROM spans") == [(f"Ask {EMAIL}",)]


def test_a_damaged_policy_stops_the_writer_rather_than_the_redaction(project):
    folder = project.store.folder
    (folder.path / "policy.json").write_text("{")
    folder.inbox.put([check(request(span(input=EMAIL)), "spans", "protobuf").entry])

    assert "policy.json is damaged" in project.cli("sql", "FROM spans", code=1).err
    assert folder.tables["spans"].files() == []


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ("redact: {rules: [emails]}", "email"),
        ("redact: {patterns: {id: '('}}", "not a regular expression"),
        ("redact: {patterns: {id: 'x*'}}", "empty text"),
        ("redact: {before: judge}", "say what to redact"),
        ("retention: {spans: 30}", "30d"),
        ("retention: {spans: 6m}", "write 180d for months, or 6min for minutes"),
        ("retention: {annotations: 12M}", "ambiguous"),
        ("retention: {spans: 0d}", "greater than 0"),
    ],
)
def test_a_bad_policy_is_refused(project, section, cause):
    project.configure(section)

    assert cause in project.cli("status", code=2).err
