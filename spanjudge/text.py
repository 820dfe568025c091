"""Text and ids from outside, as the store spells them."""

import re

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
