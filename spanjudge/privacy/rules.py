"""Finds email addresses, card numbers and API keys in text, each in time linear in its length."""

import re
from collections.abc import Callable, Iterator

from spanjudge.privacy.policy import RuleName

Place = tuple[int, int]
Finder = Callable[[str], Iterator[Place]]

MAX_MAILBOX_CHARS = 256

_DOMAIN = re.compile(r"@(?:[\w-]++\.){1,20}[^\W\d_]{2,}")
_MAILBOX_BACKWARDS = re.compile(r"[\w.%+-]+(?:'[\w.%+-]+)?")

# The groupings in which cards are printed. Issuers start with 2 to 6, which rules out Unix times, and the look-behind
# rules out the digits of a fraction or of a hex id.
_CARD = re.compile(
    r"""[2-6] (?<![A-Za-z0-9].) (?<![0-9]\..) [0-9]{3}
        (?: [0-9]{9,15} | _[0-9]{6}_[0-9]{4,5} | (?:_[0-9]{4}){2}_[0-9]{1,4} ) (?![A-Za-z0-9])""".replace(
        "_", r"[ .\xa0-]"
    ),
    re.VERBOSE,
)
_FIFTH_GROUP = re.compile(r"[ .\xa0-][0-9]{3}(?![0-9])")

_API_KEY = re.compile(
    r"""(?<![A-Za-z0-9]) (?:
          (?:sk|xai|pplx|glpat|xox[abeprs])-[\w-]{16,}
        | (?:[rs]k_live|[rs]k_test|whsec|gh[oprsu]|github_pat|lsv2)_\w{16,}
        | (?:hf|gsk|npm|r8)_[A-Za-z0-9]{30,}
        | A[KS]IA[A-Z0-9]{16}\b
        | AIza[\w-]{35,}
        | (?<![_-])eyJ[\w-]++\.eyJ[\w-]++\.[\w-]*
        | [Bb]earer\ [\w.~+/-]{20,}=* )""",
    re.VERBOSE | re.ASCII,
)
# Many times quicker to rule out than the pattern is.
_KEY_HINT = re.compile(r"[_-](?:[\w-]{16})|IA[A-Z0-9]{16}|Iza|yJ|rer ", re.ASCII)


def matches(pattern: re.Pattern[str]) -> Finder:
    return lambda text: (found.span() for found in pattern.finditer(text) if found.group())


def _emails(text: str) -> Iterator[Place]:
    """Looks for the domain first: one pattern for it all would start afresh at every letter."""
    free = 0
    for domain in _DOMAIN.finditer(text):
        at = domain.start()
        if mailbox := _MAILBOX_BACKWARDS.match(text[max(free, at - MAX_MAILBOX_CHARS) : at][::-1]):
            yield at - mailbox.end(), domain.end()
            free = domain.end()


def _cards(text: str) -> Iterator[Place]:
    position = 0
    while found := _CARD.search(text, position):
        ends = [found.end()]
        if fifth := _FIFTH_GROUP.match(text, found.end()):
            ends.append(fifth.end())
        start = found.start()
        if end := next((end for end in ends if _passes_luhn(text[start:end])), None):
            yield start, end
        position = end or start + 1  # the card may begin with the next group


def _passes_luhn(number: str) -> bool:
    digits = [int(digit) for digit in reversed(number) if digit.isdigit()]
    return (sum(digits[::2]) + sum(2 * digit - 9 * (digit > 4) for digit in digits[1::2])) % 10 == 0


def _api_keys(text: str) -> Iterator[Place]:
    return matches(_API_KEY)(text) if _KEY_HINT.search(text) else iter(())


FINDERS: dict[RuleName, Finder] = {"api_key": _api_keys, "email": _emails, "card": _cards}
