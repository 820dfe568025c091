"""Chooses the small attributes of a span that are stored a second time. `storage/attribute_index.py` says why."""

from typing import Any

import msgspec
import pyarrow as pa

from spanjudge.collector.conventions.content_keys import holds_content
from spanjudge.storage.attribute_index import family
from spanjudge.storage.schema import SPAN_INDEX

LONG_BYTES = 1_024
_MAX_LAYOUTS = 512
_MAX_CACHED_KEYS = 256
_MAX_CACHED_CHARS = 32_768  # of a layout
_MAX_NAME_CHARS = 1_024  # of a key or a scope in the caches behind `holds_content`

_json = msgspec.json.Encoder().encode
_layouts: dict[tuple[str, ...], tuple[list[str], bytes]] = {}


def index_of(attributes: dict[str, Any], scope_name: str) -> tuple[bytes, bytes]:
    """A span's values for the columns of `SPAN_INDEX`."""
    layout = (scope_name, *attributes)
    kept, left_out = _layouts.get(layout) or _learn(layout)
    short = _json({key: attributes[key] for key in kept})
    if len(short) > LONG_BYTES:
        kept = [key for key in kept if len(_json(attributes[key])) <= LONG_BYTES]
        short, left_out = _json({key: attributes[key] for key in kept}), _left_out(layout[1:], kept)
    return short, left_out


def with_index(rows: pa.Table) -> pa.Table:
    """Stored rows of any table. Spans of format 1 gain their index."""
    is_indexed = SPAN_INDEX.names[0] in rows.column_names and not rows[SPAN_INDEX.names[0]].null_count
    if is_indexed or "awaits_logs" not in rows.column_names:
        return rows
    # Raw keeps each value as it was written.
    decode = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
    values = [index_of(decode(text.as_buffer()), "") for text in rows["attributes"]]
    rows = rows.select([name for name in rows.column_names if name not in SPAN_INDEX.names])
    for place, field in enumerate(SPAN_INDEX):
        rows = rows.append_column(field, pa.array([value[place] for value in values], field.type))
    return rows


def _learn(layout: tuple[str, ...]) -> tuple[list[str], bytes]:
    scope_name, *keys = layout
    # What the index leaves out is read from `attributes`, so cutting these names can cost only time.
    kept = [key for key in keys if not holds_content(key[:_MAX_NAME_CHARS], scope_name[:_MAX_NAME_CHARS])]
    learned = kept, _left_out(layout[1:], kept)
    if len(keys) <= _MAX_CACHED_KEYS and sum(map(len, layout)) <= _MAX_CACHED_CHARS:
        if len(_layouts) >= _MAX_LAYOUTS:
            _layouts.clear()
        _layouts[layout] = learned
    return learned


def _left_out(keys: tuple[str, ...], kept: list[str]) -> bytes:
    return _json(sorted(set(map(family, set(keys).difference(kept)))))
