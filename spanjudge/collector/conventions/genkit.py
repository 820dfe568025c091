"""Genkit: every span is an action with a name, an input and an output, whose meaning depends on the action's type."""

from typing import Any

from spanjudge.collector.conventions.documents import read_documents
from spanjudge.collector.conventions.fields import Events, Found
from spanjudge.collector.conventions.layout import Convention, Source
from spanjudge.collector.conventions.sources import implies, json_value, kinds
from spanjudge.collector.conventions.usage import read_usage
from spanjudge.collector.conventions.values import Attributes, as_dict, as_list, count, text, word

KEYS: Convention = {
    "kind": [
        kinds(
            "genkit:metadata:subtype",
            LLM="model",
            TOOL="tool tool.v2",
            RETRIEVER="retriever",
            RERANKER="reranker",
            EMBEDDING="embedder",
            AGENT="agent",
        ),
        implies("genkit:type", "CHAIN"),
    ],
    "entity_name": ["genkit:name"],
    "request": [json_value("genkit:input")],
    "response": [json_value("genkit:output")],
    "session_id": ["genkit:metadata:sessionId", "genkit:sessionId"],
    "failed": [Source("genkit:state", lambda state: state == "error")],
}


def amend(found: Found, name: str, attributes: Attributes, events: Events) -> None:
    if found.kind in ("LLM", "EMBEDDING") and not found.model:
        plugin, _, model = (found.entity_name or name).partition("/")
        found.provider, found.model = (plugin or None, model) if model else (None, plugin or None)
    if found.kind == "LLM":
        usage = as_dict(as_dict(found.response).get("usage"))
        found.usage = read_usage(as_dict(usage.get("custom")) | usage)  # Anthropic's cache counts are custom ones
        found.reasoning_tokens = count(usage.get("thoughtsTokens")) or 0
    elif found.kind == "EMBEDDING":
        found.input = text("\n".join(map(_text_of, as_list(as_dict(found.request).get("input")))))
    elif found.kind in ("RETRIEVER", "RERANKER"):
        found.input = text(_text_of(as_dict(found.request).get("query")))
        documents = map(as_dict, as_list(as_dict(found.response).get("documents")))
        found.documents = read_documents(list(map(_plain_document, documents)))


def _plain_document(document: Attributes) -> Attributes:
    metadata = as_dict(document.get("metadata"))
    return {"content": _text_of(document), "id": metadata.get("id"), "score": metadata.get("score"), "meta": metadata}


def _text_of(document: Any) -> str:
    """A document is a list of parts, as a message is."""
    texts = (word(as_dict(part).get("text")) for part in as_list(as_dict(document).get("content")))
    return "\n".join(filter(None, texts)) or word(document)
