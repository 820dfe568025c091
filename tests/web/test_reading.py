"""The pages of a trace and a session: where they open, and how they show what is stored."""

import base64
import html
import json
import re
import time

import pytest

from spanjudge.web.pages import formats
from spanjudge.web.pages.reading import reading
from tests.otlp import new_span_id, new_trace_id, span
from tests.web.site import unique
from tests.web.test_pages import links, words

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="


def chosen(page):
    return re.search(r'<h2>(.*?)</h2><a class="button small"', page)[1]


def read_on(site, page):
    """All that the page's buttons bring, and those of what they bring."""
    parts = [site.page(html.unescape(address)) for address in re.findall(r'data-more="(.*?)"', page)]
    return "".join(part + read_on(site, part) for part in parts)


def tree(trace_id, **spans):
    """Each keyword is a span's name, with its parent's name and its fields."""
    ids = {name: number for number, name in enumerate(spans, 1)}
    start_ns = time.time_ns()
    return [
        span(
            name, trace_id=trace_id, span_id=ids[name], parent_id=ids.get(parent), start_ns=start_ns + ids[name], **own
        )
        for name, (parent, own) in spans.items()
    ]


def test_a_trace_opens_on_the_match_else_where_its_error_began_else_on_the_conversation(site):
    failed, fine, error = new_trace_id(), new_trace_id(), {"status": "ERROR"}
    site.send(
        *tree(
            failed, root=(None, error), ask=("root", {"input": "parcel"}), step=("root", error), tool=("step", error)
        ),
        *tree(fine, root=(None, {"kind": "CHAIN"}), rewrite=("root", {"input": "a"}), answer=("root", {"input": "b"})),
        project=(project := unique("opens")),
    )

    assert chosen(site.page(f"/traces/{failed}")) == "tool"
    assert chosen(site.page(links(site.page("/traces", project=project, q="parcel"), "/traces/")[0])) == "ask"
    assert chosen(site.page(f"/traces/{fine}")) == "answer"
    assert chosen(site.page(f"/traces/{failed}", span=f"{4:016x}", go="next-error")) == "root"
    assert "did you mean kind?" in words(site.page(f"/traces/{fine}", q="knd = 'LLM'"))


def test_whatever_is_cut_on_a_spans_page_can_be_read_on(site):
    chat = {
        f"llm.input_messages.{n}.message.{key}": value
        for n in range(70)
        for key, value in (("role", "user"), ("content", f"turn {n}."))
    }
    documents = [f"document {n}." for n in range(55)] + ["long " * 50_000 + "The end."]
    ids = {"trace_id": new_trace_id(), "span_id": new_span_id()}
    found = span(kind="RETRIEVER", trace_id=ids["trace_id"], parent_id=ids["span_id"], documents=documents)
    site.send(span(attributes=chat, **ids), found, project=unique("long"))

    for span_id, texts in (
        (ids["span_id"], [f"turn {n}." for n in range(70)]),
        (found.span_id.hex(), [*documents[:-1], "The end."]),
    ):
        page = site.page(f"/traces/{ids['trace_id']}", span=span_id).partition("What each monitor did")[0]
        assert not all(text in page for text in texts)
        whole = page + read_on(site, page)
        assert [whole.count(text) for text in texts] == [1] * len(texts)


def test_images_show_whichever_convention_holds_them(site):
    gif = base64.b64encode(b"GIF89a" + bytes(600)).decode()
    attributes = {
        "llm.input_messages.0.message.contents.0.message_content.image.image.url": f"data:image/png;base64,{PNG}",
        "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": [{"type": "blob", "content": gif}]}]),
        "drawing": "data:image/svg+xml;base64," + base64.b64encode(b"<svg><script/></svg>").decode(),
    }
    site.send(sent := span(attributes=attributes), project=unique("images"))

    page = site.page(f"/traces/{sent.trace_id.hex()}")

    shown = {site.server.request("GET", link)[1] for link in links(page, "/parts/image")}
    assert shown == {base64.b64decode(PNG), base64.b64decode(gif)}
    assert gif not in page


def test_a_sessions_failed_turn_gives_its_reason_and_a_long_turn_reads_on(site):
    trace_id, project = new_trace_id(), unique("dots")
    raised = {"status": "ERROR", "events": [("exception", {"exception.message": "card declined"})]}
    asked = {"session_id": "..", "input": "word " * 1_000 + "The end.", "status": "ERROR"}
    site.send(*tree(trace_id, agent=(None, asked), charge=("agent", raised)), project=project)

    page = site.page(links(site.page("/sessions", project=project), "/sessions/?")[0])

    assert "charge failed: card declined" in words(page)
    assert ("The end." in page, "The end." in read_on(site, page)) == (False, True)
    assert "card declined" in words(site.page(f"/traces/{trace_id}").partition("What each monitor did")[0])


def test_json_is_decoded_at_every_level_and_loses_nothing():
    written = '{"q": "\\u6ce8\\u6587", "q": 12345678901234567890.10, "args": "{\\"a\\": [\\"<b>\\", \\"\\\\ud800\\"]}"}'

    assert (
        words(reading(written, 1_000).rich)
        == 'q : " 注文 " q : 12345678901234567890.10 args : {1} a : [2] 0 : " <b> " 1 : " � "'
    )
    assert reading(written, 20).rich == "{&#34;q&#34;: &#34;注文&#34;"
    assert formats.preview('{"a": "\\u0637\\u0644", "b": "\\\\u0637') == '{"a": \u2068"طل"\u2069, "b": "\\\\u0637'
    assert reading("[" * 9_000 + "]" * 9_000, 20_000).rich is None


@pytest.mark.parametrize(
    "written",
    [
        "[a](javascript:alert(1))",
        "![a](http://127.0.0.1:9/a.png)",
        "![a](/v1/export)",
        "<img src=x>",
        "|a|\n|:-:|\n|b|",
    ],
)
def test_markdown_runs_and_loads_nothing(written):
    rich = reading(f"**Yes**\n\n{written}", 1_000).rich

    assert "<strong>Yes</strong>" in rich
    assert not re.search(r'<img|href="javascript|style=', rich)
