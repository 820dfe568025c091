import json

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from spanjudge.collector.conventions import history
from spanjudge.collector.conventions.history import HistoryReader, SharedMessages
from spanjudge.collector.conventions.messages import read_listed_messages

SYSTEM = {"role": "system", "content": "Be brief. " * history.SHORTEST_CHARS}
TURNS = [
    {"role": "user", "content": "Yes"},
    {"role": "user", "content": 'It says }, {"role": "system"}]'},
    {"role": "assistant", "parts": [{"type": "tool_call", "id": "1", "name": "f", "arguments": [{}, {"role": 1}]}]},
    {"role": "tool", "parts": [{"type": "tool_call_response", "id": "1", "response": "é"}]},
    {"role": "assistant", "content": "", "score": float("nan")},
    {"type": "reasoning"},
    {"content": "No role"},
    "A bare text",
    ["user", "A pair"],
]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    calls=st.lists(st.tuples(st.integers(0, 2), st.lists(st.sampled_from(TURNS), max_size=3), st.booleans())),
    separators=st.sampled_from([(",", ":"), (", ", ": ")]),
)
def test_interleaved_conversations_read_as_each_call_would_alone(calls, separators):
    reader, conversations = HistoryReader(), [[SYSTEM], [SYSTEM], [SYSTEM | {"content": "Other. " * 500}]]

    for which, turns, is_cut in calls:
        conversations[which] = conversations[which] + turns
        text = json.dumps(conversations[which], separators=separators)
        text = f"{text[:-7]}}}]" if is_cut else text
        read = reader.read(text)

        assert read == read_listed_messages(text)
        if type(read) is SharedMessages:
            assert (read.json, bytes(read.quoted)) == (msgspec.json.encode(read), msgspec.json.encode(text))


def test_a_history_that_goes_on_is_not_read_again_and_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(history, "KEPT_CHARS", 50_000)
    reader = HistoryReader()
    first = reader.read(json.dumps([SYSTEM, TURNS[0]]))

    second = reader.read(json.dumps([SYSTEM, TURNS[0], TURNS[2], TURNS[3]]))
    for number in range(50):
        reader.read(json.dumps([SYSTEM, {"role": "user", "content": str(number)}]))

    assert second[0] is first[0]
    assert len(reader._latest) <= 6
