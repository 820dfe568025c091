"""Keyless checks of an answer's text, cheap enough for all traffic. Output that is not text is read as its JSON."""

import inspect
import json
import re
import unicodedata
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue

from spanjudge.errors import UsageError
from spanjudge.evaluators.binding import Need
from spanjudge.evaluators.evaluator import Evaluator
from spanjudge.evaluators.json_schemas import schema_checker
from spanjudge.evaluators.result import Verdict
from spanjudge.evaluators.versions import version_of
from spanjudge.text import as_text, jsonable

# Not any number: YAML has already turned 1.10 into 1.1.
Keyword = Annotated[str, Field(min_length=1), BeforeValidator(lambda word: str(word) if type(word) is int else word)]
Keywords = Annotated[Sequence[Keyword], Field(min_length=1)]


class Check(Evaluator):
    """A built-in code evaluator. The parameters of a subclass's `__init__` are its options in the config."""

    NAME: ClassVar[str]
    REVISION: ClassVar[int] = 1
    """Stands for the code in the version. Raise it when results change."""
    CAN_HANG: ClassVar[bool] = False
    """Whether some text can keep it busy for so long that it must run in a process that can be killed."""
    MAY_BE_NONE: ClassVar[tuple[str, ...]] = ()
    """The inputs for which None is worth judging."""

    check: Callable[..., Any]

    def __init__(self, name: str | None, **options: object) -> None:
        self._options, identity = options, [self.NAME, self.REVISION, options]
        inputs = {
            key: Need.FIELD if key in self.MAY_BE_NONE else Need.VALUE if is_required else Need.OPTIONAL
            for key, is_required in self.input_names().items()
        }
        super().__init__(
            self.check, name=name or self.NAME, description=self.summary(), inputs=inputs, identity=identity
        )

    @property
    def earlier_revisions(self) -> list[str]:
        """The versions that it had with these options before its code was corrected."""
        return [version_of([self.NAME, n, self._options], *self._version_parts()) for n in range(1, self.REVISION)]

    @classmethod
    def input_names(cls) -> dict[str, bool]:
        """Each with whether it is required."""
        _, *parameters = inspect.signature(cls.check).parameters.values()
        return {each.name: each.default is each.empty for each in parameters}

    @classmethod
    def summary(cls) -> str:
        return (cls.__doc__ or "").partition("\n")[0]


def comparable(text: str, *, case_sensitive: bool = True) -> str:
    """One spelling for text that reads the same, whether its accents are composed or stand apart."""
    return unicodedata.normalize("NFC", text if case_sensitive else unicodedata.normalize("NFD", text).casefold())


def comparable_json(value: Any) -> Hashable:
    """Equal for equal JSON values. True is not 1, and 1 is 1.0."""
    if isinstance(value, str):
        return comparable(value)
    if isinstance(value, dict):
        return frozenset([(comparable_json(key), comparable_json(each)) for key, each in value.items()])
    if isinstance(value, list | tuple):
        return tuple(map(comparable_json, value))
    if isinstance(value, int | float | None):
        return (bool, value) if isinstance(value, bool) else value
    return comparable_json(jsonable(value))


class _KeywordCheck(Check):
    REVISION = 2

    def __init__(self, keywords: Keywords, name: str | None = None, *, case_sensitive: bool = True) -> None:
        self.keywords = [keywords] if isinstance(keywords, str) else list(keywords)
        if not self.keywords or not all(isinstance(keyword, str) and keyword for keyword in self.keywords):
            raise UsageError(f"keywords must be text and not empty, unlike {keywords!r:.80}")
        self._case_sensitive = case_sensitive
        self._sought = [(keyword, comparable(keyword, case_sensitive=case_sensitive)) for keyword in self.keywords]
        self._usual = {found: self._verdict_on(*found) for found in [(), tuple(self.keywords)]}
        super().__init__(name, keywords=sorted(self.keywords), case_sensitive=case_sensitive)

    def check(self, output: Any) -> Verdict:
        text = comparable(as_text(output), case_sensitive=self._case_sensitive)
        found = tuple([keyword for keyword, folded in self._sought if folded in text])
        return self._usual.get(found) or self._verdict_on(*found)

    def _verdict_on(self, *found: str) -> Verdict:
        raise NotImplementedError


class ContainsAnyKeyword(_KeywordCheck):
    """Whether the output contains at least one of some keywords."""

    NAME = "contains_any_keyword"

    def _verdict_on(self, *found: str) -> Verdict:
        return Verdict(bool(found), f"found {_listed(found)}" if found else f"did not find {_listed(self.keywords)}")


class ContainsKeyword(ContainsAnyKeyword):
    """Whether the output contains a keyword."""

    NAME = "contains_keyword"

    def __init__(self, keyword: Keyword, name: str | None = None, *, case_sensitive: bool = True) -> None:
        super().__init__([keyword], name, case_sensitive=case_sensitive)
        self.keyword = keyword


class ContainsAllKeywords(_KeywordCheck):
    """Whether the output contains every one of some keywords."""

    NAME = "contains_all_keywords"

    def _verdict_on(self, *found: str) -> Verdict:
        absent = [keyword for keyword in self.keywords if keyword not in found]
        return Verdict(not absent, f"did not find {_listed(absent)}" if absent else f"found {_listed(found)}")


def _listed(keywords: Sequence[str]) -> str:
    return ", ".join(map(repr, keywords))


def _compiled(pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise UsageError(f"not a valid regular expression: {error}") from None


def _valid_pattern(pattern: str) -> str:
    if "\b" in pattern:
        raise UsageError(r"in double quotes YAML reads \b as a backspace: put the pattern in single quotes")
    return _compiled(pattern).pattern


class MatchesRegex(Check):
    """Whether a regular expression matches somewhere in the output."""

    NAME = "matches_regex"
    CAN_HANG = True

    def __init__(
        self,
        pattern: Annotated[str, AfterValidator(_valid_pattern)],
        name: str | None = None,
        *,
        full_match: bool = False,
    ) -> None:
        self.pattern = _compiled(pattern)
        # A pattern that spells out an accented letter means it in either Unicode form.
        self._composes = not self.pattern.pattern.isascii()
        if self._composes:
            self.pattern = re.compile(comparable(self.pattern.pattern), self.pattern.flags)
        self._match = self.pattern.fullmatch if full_match else self.pattern.search
        super().__init__(
            name, pattern=self.pattern, full_match=full_match, **({"form": "NFC"} if self._composes else {})
        )

    def check(self, output: Any) -> Verdict:
        # The match is not quoted: patterns often look for secrets.
        match = self._match(comparable(as_text(output)) if self._composes else as_text(output))
        return Verdict(bool(match), f"matches at character {match.start()}" if match else "no match")


class ExactMatch(Check):
    """Whether the output equals the expected value."""

    NAME = "exact_match"
    REVISION = 3

    def __init__(self, name: str | None = None, *, case_sensitive: bool = True, strip: bool = False) -> None:
        self._case_sensitive, self._strip = case_sensitive, strip
        super().__init__(name, case_sensitive=case_sensitive, strip=strip)

    def check(self, output: Any, expected: Any) -> Verdict:
        texts = isinstance(output, str) + isinstance(expected, str)
        if texts and self._normal(output) == self._normal(expected):
            return Verdict(True)
        try:  # Beside a value that is not text, text stands for the JSON that it holds.
            return Verdict(texts < 2 and comparable_json(parse_json(output)) == comparable_json(parse_json(expected)))
        except ValueError:
            return Verdict(False)

    def _normal(self, value: Any) -> str:
        text = as_text(value).strip() if self._strip else as_text(value)
        return comparable(text, case_sensitive=self._case_sensitive)


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not a JSON value")


_decode = json.JSONDecoder(parse_constant=_refuse).decode


def parse_json(value: Any) -> Any:
    """Parse text strictly, or turn an object into plain JSON values. Raises ValueError."""
    try:
        text = value if isinstance(value, str) else json.dumps(value, default=jsonable)
        return _decode(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None


class JSONParsable(Check):
    """Whether the output is valid JSON."""

    NAME = "json_parsable"

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)

    def check(self, output: Any) -> Verdict:
        try:
            parse_json(output)
        except ValueError as error:
            return Verdict(False, f"not JSON: {error}")
        return Verdict(True)


def _valid_schema(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    schema_checker(schema)
    return schema


class MatchesJSONSchema(Check):
    """Whether the output is JSON that fits a JSON Schema."""

    NAME = "json_schema"
    CAN_HANG = True

    def __init__(
        self, schema: Annotated[Mapping[str, JsonValue], AfterValidator(_valid_schema)], name: str | None = None
    ) -> None:
        self._problem, self._written = schema_checker(schema), json.dumps(schema, sort_keys=True)
        # A browser sends 1.0 back as 1.
        whole = json.loads(self._written, parse_float=lambda text: int(n) if (n := float(text)).is_integer() else n)
        super().__init__(name, schema=json.dumps(whole))

    def _former_identities(self) -> list[object]:
        return [[self.NAME, 1, {"schema": self._written}]]

    def check(self, output: Any) -> Verdict:
        try:
            value = parse_json(output)
        except ValueError as error:
            return Verdict(False, f"not JSON: {error}")
        problem = self._problem(value)
        return Verdict(not problem, problem)
