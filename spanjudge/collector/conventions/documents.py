"""Read retrieved documents, in any framework's shape."""

from typing import Any

from spanjudge.collector.conventions.fields import Document
from spanjudge.collector.conventions.layout import with_plain_keys
from spanjudge.collector.conventions.values import Attributes, as_dict, first, is_repr, label, number, structure, text

_LIST_KEYS = (
    *("documents", "docs", "output", "outputs", "results", "result", "nodes", "source_nodes", "matches", "hits"),
    *("passages", "chunks", "retrievalResults", "points", "data"),
)
_CONTENT_KEYS = ("content", "page_content", "pageContent", "text", "document", "chunk", "passage", "long_text", "body")


def read_documents(value: Any) -> list[Document] | None:
    """Read a list of documents or texts. One whose text was not recorded keeps its place, with empty content."""
    value = structure(value)
    if type(value) is dict:
        value = first(value, _LIST_KEYS) or (value if first(value, _CONTENT_KEYS) else None)
    if type(value) is not list:
        value = [] if value is None or (type(value) is str and value.startswith(("[{", '{"', '["'))) else [value]
    elif len(value) == 1 and type(value[0]) is list and not _is_scored(value[0]):
        value = value[0]  # a batch of one query
    return [_document(item) for item in value if not is_repr(item)] or None


def _is_scored(item: Any) -> bool:
    return type(item) is list and len(item) == 2 and type(item[0]) is dict and type(item[1]) in (int, float)


def _document(item: Any) -> Document:
    if _is_scored(item):
        item = {**item[0], "score": item[1]}
    if type(item) is not dict:
        return {"content": text(item) or ""}
    body = item.get("content")
    if type(body) is not str:
        item, body = _unwrapped(item)
    document: Document = {"content": text(body) or ""}
    if (document_id := item.get("id", item.get("id_"))) is not None and (document_id := label(document_id)):
        document["id"] = document_id
    if (score := number(item.get("score"))) is not None:
        document["score"] = score
    if metadata := item.get("metadata") or item.get("meta"):
        document["metadata"] = structure(metadata)
    return document


def _unwrapped(item: Attributes) -> tuple[Attributes, Any]:
    """A document's fields and its text. A record with no field known to hold text is its own text."""
    if "document.content" in item:
        item = with_plain_keys(item)
    for wrapper in ("node", "kwargs", "document", "payload", "_source", "content"):
        if type(inner := item.get(wrapper)) is dict:
            item = {**item, wrapper: None, **inner}
            break
    body = first(item, _CONTENT_KEYS) or first(as_dict(item.get("metadata")), _CONTENT_KEYS)
    return item, item if body is None and item.keys() - {"id", "score", "distance", "metadata", "content"} else body
