"""Finds what the built-in `redact` rules mask, each in time linear in the text's length."""

import functools
import re
from collections.abc import Callable, Iterator

from spanjudge.privacy.policy import RuleName

Place = tuple[int, int]
Finder = Callable[[str], Iterator[Place]]

MAX_MAILBOX_CHARS = 256
MAX_PHONE_WORD_CHARS = 32

# Scripts that put no space between an address and the words around it: Thai, Lao, Burmese, Khmer, Chinese, Japanese and
# Korean. An address ends where they begin. One that is itself written in them has no clear ends, so it gets short ones.
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1100-\u11ff\u1780-\u17ff\u3040-\u9fff\uac00-\ud7af\uff66-\uff9f"
_WORD, _LETTER = rf"[^\W{_UNSPACED}]", rf"[^\W\d_{_UNSPACED}]"
_DOMAIN = re.compile(
    rf"""@ (?: (?:(?:{_WORD}|-)++\.){{1,20}} {_LETTER}{{2,}}
             | (?:[\w-]{{1,63}}+\.){{1,20}}? (?:{_LETTER}{{2,}} | [{_UNSPACED}]{{2,3}}) )""",
    re.VERBOSE,
)
_ESCAPE_BACKWARDS = r"[0-9A-Fa-f]{2}%|[0-9A-Fa-f]{4}u\\|[nrt]\\"  # such as %20 or \n before it
_MAILBOX_PART = rf"(?:(?!{_ESCAPE_BACKWARDS})(?:{_WORD}|[.%+-]))+"
_MAILBOX_BACKWARDS = re.compile(rf"{_MAILBOX_PART}(?:'{_MAILBOX_PART})?|[{_UNSPACED}]{{1,4}}")

# The groupings in which cards are printed. Issuers start with 2 to 6, which rules out Unix times, and the look-behind
# rules out the digits of a fraction or of a hex id.
_CARD = re.compile(
    r"""[2-6] (?<![A-Za-z0-9].) (?<![0-9]\..) [0-9]{3}
        (?: [0-9]{9,15} | _[0-9]{6}_[0-9]{4,5} | (?:_[0-9]{4}){2}_[0-9]{1,4} ) (?![A-Za-z0-9])""".replace(
        "_", r"[ .+\xa0-]"
    ),
    re.VERBOSE,
)
_FIFTH_GROUP = re.compile(r"[ .+\xa0-][0-9]{3}(?![0-9])")

_API_KEY = re.compile(
    r"""(?<![A-Za-z0-9]) (?:
          (?:sk|xai|pplx|glpat|xox[abeprs])-[\w-]{16,}
        | (?:[rs]k_live|[rs]k_test|whsec|gh[oprsu]|github_pat|lsv2)_\w{16,}
        | (?:hf|gsk|npm|r8)_[A-Za-z0-9]{30,}
        | A[KS]IA[A-Z0-9]{16}\b
        | AIza[\w-]{35,}
        | (?<![_-])eyJ[\w-]++\.eyJ[\w-]++\.[\w-]*
        | [Bb]earer[ +][\w.~+/-]{20,}=* )""",
    re.VERBOSE | re.ASCII,
)
# Many times quicker to rule out than the pattern is.
_KEY_HINT = re.compile(r"[_-](?:[\w-]{16})|IA[A-Z0-9]{16}|Iza|yJ|rer[ +]", re.ASCII)

_GAP = r"[ +\xa0-]"  # a form sends a space as +
_IBAN_START = re.compile(r"[0-9](?<=[A-Za-z]{2}.)(?<![A-Za-z0-9]...)[0-9]")  # the two check digits
_IBAN_COUNTRIES = """
    AD24 AE23 AL28 AT20 AZ28 BA20 BE16 BG22 BH22 BI27 BR29 BY28 CH21 CR22 CY28 CZ24 DE22 DJ27 DK18 DO28 EE20 EG29 ES24
    FI18 FK18 FO18 FR27 GB22 GE22 GI23 GL18 GR27 GT28 HN28 HR21 HU28 IE22 IL23 IQ23 IS26 IT27 JO30 KW30 KZ20 LB28 LC32
    LI21 LT20 LU20 LV21 LY25 MC27 MD24 ME22 MK19 MN20 MR27 MT31 MU30 NI28 NL18 NO15 OM23 PK24 PL28 PS29 PT25 QA29 RO24
    RS22 RU33 SA24 SC31 SD18 SE24 SI19 SK24 SM27 SO23 ST25 SV28 TL23 TN24 TR26 UA29 VA22 VG24 XK20 YE30"""
_IBAN_LENGTHS = {country[:2]: int(country[2:]) for country in _IBAN_COUNTRIES.split()}

# Where a number may start: not within a word, a fraction, a time or a longer code, and with enough digits to come.
_PHONE_LIKE = re.compile(r"[+(0-9](?<![A-Za-z0-9].)(?<![0-9][.:/].)(?<![A-Za-z0-9]-.)(?=(?:[ .()+\xa0-]{0,3}[0-9]){6})")
_PHONE_END = r"(?![A-Za-z0-9]|[.:/-][0-9])"
_PHONE = re.compile(
    r"""(?: \+ [17] (?:_{0,2}[0-9]){10}
          | \+ (?![0-9]{4}-[01][0-9]-[0-3][0-9]\b | [0-9]+\.[0-9]+(?![.0-9])) [2-689] (?:_{0,2}[0-9]){8,14}
          | (?:1_)? (?: \([2-9][0-9]{2}\)_?[0-9]{3}_ | [2-9][0-9]{2}(_)[0-9]{3}\1 ) [0-9]{4}    # North America
          | (?= (?:_{0,2}[0-9]){10,12} (?![0-9]) )                                              # with a trunk prefix
            (?! [0-9]{2}_[0-9]{2}_(?:19|20)[0-9]{2}\b )
            (?: 0[1-9][0-9]{0,3}(_)[0-9]{2,8}(?:\2[0-9]{2,4}){0,3}
              | \(0[1-9][0-9]{0,3}\)_?[0-9]{3,8}(?:_[0-9]{2,4}){0,2} )
          | 1[3-9][0-9](_)[0-9]{4}\3[0-9]{4}                                                    # a Chinese mobile
        )""".replace("_", r"[ .()+\xa0-]")
    + _PHONE_END,
    re.VERBOSE,
)
_ANY_PHONE = re.compile(
    rf"(?![0-9]{{4}}-[01][0-9]-[0-3][0-9]\b)[+(]?[0-9](?:[ .()+\xa0-]{{0,2}}[0-9]){{6,14}}{_PHONE_END}"
)
_PHONE_WORD = re.compile(
    r"""(?: (?: (?<![a-z]) | (?-i:(?<=[a-z]{2})(?=[A-Z])) )  # a word starts, or its part of homePhone
            (?:(?:tele|cell)?phones?|tel|t[eé]l[eé]f?(?:on|ono|phone)|mobile?|cell|fax|whatsapp|call[ +]me)
          | 电话|電話|手机|手機|携帯|전화|телефон )
        (?: [\W_] | numbers?|no|is|at|on | [号號码碼番是为為は] | [번호는] ){0,8} \Z""",
    re.VERBOSE | re.IGNORECASE,
)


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


def _ibans(text: str) -> Iterator[Place]:
    for start in _IBAN_START.finditer(text):
        at = start.start() - 2
        length = _IBAN_LENGTHS.get(text[at : at + 2].upper())
        if length and (found := _iban_of(length).match(text, at)):
            compact = re.sub(_GAP, "", found.group())
            if int("".join(str(int(char, 36)) for char in compact[4:] + compact[:4])) % 97 == 1:
                yield found.span()


@functools.cache
def _iban_of(length: int) -> re.Pattern[str]:
    return re.compile(rf"[A-Za-z0-9]{{4}}(?:{_GAP}?[A-Za-z0-9]){{{length - 4}}}(?![A-Za-z0-9])")


def _phones(text: str) -> Iterator[Place]:
    """A bare run of digits is more often an order number or a time, so it counts only after a word for a phone."""
    for digits in _PHONE_LIKE.finditer(text):
        start = digits.start()
        if found := _PHONE.match(text, start):
            yield found.span()
        elif _PHONE_WORD.search(text, max(0, start - MAX_PHONE_WORD_CHARS), start):
            yield from (found.span() for found in [_ANY_PHONE.match(text, start)] if found)


@functools.lru_cache(maxsize=4_096)
def names_a_phone(key: str) -> bool:
    """Whether a value's key is one such as `phone`, `user.phone_number` or `phones.0`."""
    return _PHONE_WORD.search(key[-MAX_PHONE_WORD_CHARS:].rstrip("0123456789")) is not None


FINDERS: dict[RuleName, Finder] = {
    "api_key": _api_keys,
    "email": _emails,
    "iban": _ibans,
    "card": _cards,
    "phone": _phones,
}
