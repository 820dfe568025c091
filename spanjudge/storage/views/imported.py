"""An imported result's chance of having been sampled. The table has no column for it, so it leads the row's metadata.

It is spelt in letters, which no redaction pattern for a number can match.
"""

_KEY = "spanjudge.sampled_at"
_START = f'{{"{_KEY}":"'
_DIGITS, _LETTERS = "0123456789", "ghijklmnop"

HAS_RATE = f"(imported AND monitor IS NOT NULL AND starts_with(metadata, '{_START}'))"
RATE = f"""CASE WHEN {HAS_RATE}
           THEN try_cast(translate(split_part(metadata, '"', 4), '{_LETTERS}', '{_DIGITS}') AS DOUBLE) END"""
OWN_METADATA = f"""CASE WHEN {HAS_RATE} THEN nullif(regexp_replace(metadata, '^[^:]*:"[^"]*",?', '{{'), '{{}}')
                   ELSE metadata END"""

# How the metadata of a row with a rate starts, and of one that was not sampled.
WITH_RATE, WITH_FULL_RATE = _START, f'{_START}h.g"'


def with_rate(metadata: dict[str, object] | None, rate: float | None) -> dict[str, object]:
    spelt = {} if rate is None else {_KEY: repr(rate).translate(str.maketrans(_DIGITS, _LETTERS))}
    return spelt | {key: value for key, value in (metadata or {}).items() if key != _KEY}
