"""Text that can be stored and sent: from any value, from broken Unicode, and from ids however they are spelt."""

import dataclasses
import json
import re
import sys
from collections.abc import Iterator, Mapping
from datetime import date, time
from enum import Enum
from typing import Any

import msgspec

_HEX_ID = re.compile(r"[0-9a-f]{32}|[0-9a-f]{16}")


def well_formed(text: str) -> str:
    """Replace lone surrogates. JSON and Python allow half an emoji, and UTF-8 does not."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def as_hex_id(text: str) -> str | None:
    """The trace or span id that the text spells, if any: in any case, with the SDK's `0x`, or dashed as a UUID."""
    bare = text.strip().lower().removeprefix("0x").replace("-", "")
    return bare if _HEX_ID.fullmatch(bare) else None


def normal_id(text: str) -> str:
    """A trace or span id as the store spells it. Any other text is kept, and matches no span."""
    return as_hex_id(text) or well_formed(text)


def as_text(value: object) -> str:
    """Text as it is, and anything else as readable JSON."""
    if isinstance(value, str):
        return value
    if not isinstance(value, dict | list | tuple | int | float | None):
        return as_text(jsonable(value))
    return json.dumps(value, ensure_ascii=False, default=jsonable)


def jsonable(value: Any) -> Any:
    """The nearest JSON value to an object that `json` does not know, one level deep."""
    # The writer's process does without pydantic, and where it is not loaded there is no model.
    if (pydantic := sys.modules.get("pydantic")) and isinstance(value, pydantic.BaseModel):
        return value.model_dump(mode="json")
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=as_text)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if hasattr(value, "tolist"):
        return value.tolist()
    return str(value)


def metadata_json(metadata: Mapping[str, Any]) -> str:
    """Whatever an evaluator put in its metadata, the result is kept."""
    try:
        return msgspec.json.encode(metadata, enc_hook=jsonable).decode()
    except (TypeError, ValueError, RecursionError):
        return msgspec.json.encode({"repr": ascii(metadata)}).decode()


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def texts_in(value: object) -> Iterator[str]:
    """Every string in a JSON value, keys apart."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from texts_in(each)
