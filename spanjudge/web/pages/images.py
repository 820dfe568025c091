"""The images that a span holds. Every convention puts them elsewhere, so they are found by how their base64 begins."""

import base64
import binascii
import re

from spanjudge.errors import NotFound
from spanjudge.storage.reader import Row
from spanjudge.text import texts_in

# SVG is not among them, since it can hold a script.
_MEDIA_TYPES = {"iVBORw0KGgo": "image/png", "/9j/": "image/jpeg", "R0lGOD": "image/gif", "UklGR": "image/webp"}
_STARTS = r"iVBORw0KGgo|/9j/|R0lGOD|UklGR[\w+/]{6}XRUJQ"  # a WAV file begins as WebP does
_IMAGE = re.compile(rf"""(?:^|(?<=[,"']))(?:{_STARTS})[A-Za-z0-9+/]{{20,}}={{0,2}}""")
_DATA = re.compile(r"(?<=;base64,)[A-Za-z0-9+/]{400,}={0,2}")
_CONTENT = ("input", "output", "input_messages", "output_messages", "attributes", "events")


def images_in(span: Row) -> list[str]:
    """Each one once, as base64."""
    texts = (text for name in _CONTENT for text in texts_in(span[name]) if _may_hold_one(text))
    return list(dict.fromkeys(found for text in texts for found in _IMAGE.findall(text)))


def image_links(span: Row) -> list[str]:
    """The addresses of images elsewhere, which no page loads."""
    values = (value for key, value in span["attributes"].items() if key.endswith(("image.url", "image_url.url")))
    return list(dict.fromkeys(each for each in values if str(each).startswith(("http://", "https://"))))


def image_file(span: Row, number: int) -> tuple[bytes, str]:
    """Its bytes and its media type."""
    try:
        encoded = images_in(span)[number]
        return base64.b64decode(f"{encoded}=="), next(_MEDIA_TYPES[s] for s in _MEDIA_TYPES if encoded.startswith(s))
    except (IndexError, binascii.Error):
        raise NotFound("the span has no such image, or its sender cut it short") from None


def without_files(text: str) -> str:
    """The text with each long run of base64 replaced by its size."""

    def size(found: re.Match[str]) -> str:
        return found[0] if len(found[0]) < 400 else f"…({len(found[0]) * 3 / 4_000:,.0f}kB)"

    if ";base64," in text:
        text = _DATA.sub(size, text)
    return _IMAGE.sub(size, text) if _may_hold_one(text) else text


def _may_hold_one(text: str) -> bool:
    """Far quicker than the pattern."""
    return any(start in text for start in _MEDIA_TYPES)
