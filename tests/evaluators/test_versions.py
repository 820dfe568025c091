import json
import subprocess
import sys

import pytest

from spanjudge import (
    LLM,
    ClassificationEvaluator,
    ContainsAnyKeyword,
    ContainsKeyword,
    HallucinationEvaluator,
    JSONParsable,
    MatchesJSONSchema,
    MatchesRegex,
    bind_evaluator,
    create_evaluator,
)

CHECKS = '''
import time
import my_limits
from my_words import BANNED
from spanjudge import create_evaluator

STARTED = time.time()
SCALE = 2
WEIGHTS = {"a", "b", "c"}
WEIGHTS.add("d")

def helper(text):
    return len(text) * SCALE + len(WEIGHTS)

def unrelated():
    return 1

@create_evaluator(name="first")
def check(output, bonus=3):
    """A docstring."""
    return helper(output) + bonus < my_limits.LONGEST and BANNED not in output and STARTED > 0
'''
MODULES = {"my_checks": CHECKS, "my_limits": "LONGEST = 80\nUNUSED = 5", "my_words": "BANNED = 'darn'"}


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ("+ bonus", "- bonus", True),
        ("bonus=3", "bonus=4", True),
        ("len(text) *", "len(text) /", True),
        ("SCALE = 2", "SCALE = 3", True),
        ('add("d")', 'add("e")', True),
        ("LONGEST = 80", "LONGEST = 81", True),
        ("darn", "drat", True),
        ("return 1", "return 2", False),
        ("UNUSED = 5", "UNUSED = 6", False),
        ("A docstring.", "Another.", False),
        ('name="first"', 'name="second"', False),
        ("SCALE = 2", "\n\n# A comment.\nSCALE = (2)", False),
    ],
)
def test_the_version_follows_the_code_that_an_evaluator_uses_and_no_other(build, old, new, changes):
    edited = {name: source.replace(old, new) for name, source in MODULES.items()}

    assert (build("my_checks:check", **MODULES).version != build("my_checks:check", **edited).version) == changes


def test_the_version_is_the_same_in_another_process_and_folder(build, tmp_path):
    version = build("my_checks:check", **MODULES).version
    copy = (tmp_path / "0").rename(tmp_path / "elsewhere")
    command = [sys.executable, "-c", "import my_checks; print(my_checks.check.version)"]

    assert subprocess.check_output(command, cwd=copy, text=True).strip() == version


def test_the_version_follows_closures_options_mapping_and_model_but_not_name_limits_or_price():
    def longer_than(limit, **options):
        return create_evaluator(lambda output: len(output) > limit, **options)

    def judged(model="m", **options):
        return HallucinationEvaluator(LLM(model=model, **options))

    keyword = ContainsKeyword("a")
    different = [longer_than(1), longer_than(2), longer_than(2, version="1"), keyword, ContainsKeyword("b")]
    different += [bind_evaluator(keyword, {"output": "x"}), judged(), judged("n"), judged(temperature=0)]

    assert len({evaluator.version for evaluator in different}) == len(different)
    assert longer_than(1, version="1").version == longer_than(2, version="1").version
    assert ContainsKeyword("a", name="other").version == keyword.version
    assert judged(limits={"concurrency": 1}, price={"input": 1}, timeout=5, api_key="k").version == judged().version


LIBRARY = """
import dataclasses, time, uuid
import pydantic

class Classifier:
    def __init__(self, model="cheap", temperature=None, api_key=None, base_url=None):
        self.engine = model.lower()
        self.extra = {"api_key": api_key} if api_key else {}
        if temperature is not None:
            self.extra["temperature"] = temperature
        self.base_url = base_url
        self.calls, self.born, self.tag = 0, time.time(), uuid.uuid4().hex

    def __call__(self, output):
        self.calls += 1
        return 1

class Factuality(Classifier):
    def __init__(self, **options):
        super().__init__(**options)

@dataclasses.dataclass(slots=True)
class Faithfulness:
    llm: object
    born: float = dataclasses.field(default_factory=time.time)
    def __call__(self, output): return self.llm(output)

class Rubric(pydantic.BaseModel):
    options: dict
    tag: str = pydantic.Field(default_factory=lambda: uuid.uuid4().hex)
    def __call__(self, output): return 1

def make_scorer(model="cheap", temperature=None, api_key=None, base_url=None):
    return lambda output: bool([model, temperature, api_key, base_url])
"""
USES = {
    "closure": "check = (lambda scorer: lambda output: scorer(output))(MADE)",
    "global": "scorer = MADE\ndef check(output): return scorer(output)",
    "partial": "check = functools.partial(lambda scorer, output: scorer(output), MADE)",
}


@pytest.mark.parametrize(
    ("use", "made"),
    [
        *((use, "Factuality(**options)") for use in USES),
        ("closure", "Faithfulness(Factuality(**options))"),
        ("global", "Faithfulness(Factuality(**options))"),
        ("partial", "Rubric(options=options)"),
        ("closure", "make_scorer(**options)"),
        ("closure", "(lambda judge: lambda output: bool(judge))(LLM(**options))"),
    ],
)
def test_the_version_follows_the_settings_of_a_librarys_object_and_not_its_state(
    use, made, build, tmp_path, monkeypatch
):
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "my_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(installed)
    monkeypatch.delitem(sys.modules, "my_library", raising=False)
    source = "import functools, json, pathlib\nfrom my_library import *\nfrom spanjudge import LLM\n"
    source += f"options = json.loads(pathlib.Path({str(tmp_path / 'options')!r}).read_text())\n"

    def version(**options):
        (tmp_path / "options").write_text(json.dumps({"model": "cheap"} | options))
        evaluator = build("my_checks:check", my_checks=source + USES[use].replace("MADE", made))
        evaluator.evaluate(output="used once")
        assert create_evaluator(evaluator.function).version == evaluator.version
        assert evaluator.version not in evaluator.former_versions  # which stood for any settings
        return evaluator.version

    assert version() == version(api_key="rotated", base_url="http://localhost:1")
    assert len({version(), version(model="dear"), version(temperature=0.5)}) == 3


def test_of_the_environment_and_a_config_object_only_what_is_used_counts(build, monkeypatch):
    source = """
import os, types, openai
LIMIT, KEY = int(os.environ["MY_LIMIT"]), os.environ["MY_KEY"]
client = openai.OpenAI(api_key=KEY, base_url="http://localhost/" + KEY)
config = types.SimpleNamespace(**{name: os.environ[f"MY_{name}"] for name in ("WORD", "RELEASE")})
def check(output): return client and len(output) < LIMIT and config.WORD in output
"""

    def version(**changed):
        for name, value in ({"LIMIT": "1", "KEY": "a", "WORD": "a", "RELEASE": "a"} | changed).items():
            monkeypatch.setenv(f"MY_{name}", value)
        return build("my_checks:check", my_checks=source).version

    assert version() == version(KEY="b", RELEASE="b")
    assert len({version(), version(LIMIT="2"), version(WORD="b")}) == 3


def test_the_order_or_spelling_of_options_changes_neither_version_nor_prompt():
    def judge(**choices):
        return ClassificationEvaluator("a", LLM(model="m"), "{{output}}?", choices)

    first, second = judge(yes=1, no=0), judge(no=0, yes=1)

    assert (first.version, first.prompt({"output": "a"})) == (second.version, second.prompt({"output": "a"}))
    assert first.version != judge(yes=0, no=1).version
    assert MatchesJSONSchema({"minimum": 1.0}).version == MatchesJSONSchema({"minimum": 1}).version
    assert ContainsAnyKeyword(["a", "b"]).version == ContainsAnyKeyword(["b", "a"]).version
    assert "079f7120c3d4" in first.former_versions


def test_what_judges_as_it_did_in_format_1_has_the_same_version_on_every_python(build):
    source = """
word = 1
def check(output, limits):
    unit = "characters"
    return all(word for word in [unit for _ in output]), f"{len(output):>{word}} of {limits['most']!r}\\n{{{unit}}}"
"""
    evaluators = [JSONParsable(), MatchesRegex("a+"), HallucinationEvaluator(LLM(model="m"))]
    evaluators += [build("my_checks:check", my_checks=source)]

    assert [each.version for each in evaluators] == ["ce39789c0ebe", "4010967f16b8", "d40ee181efee", "a4151109604d"]
    assert "8d5af6f31c30" not in ContainsKeyword("a").former_versions  # it judges some texts differently now
