import pickle

import pytest
from pydantic import Field

from spanjudge import UsageError
from spanjudge.evaluators.catalogue import catalogue
from spanjudge.evaluators.judge.settings import JudgeSpec
from spanjudge.evaluators.spec import EvaluatorSpec, build_evaluator
from spanjudge.yaml_files import Section, located, read_model

METRIC = """\
name: politeness
description: Whether it is polite
optimization_direction: Minimize
messages:
  - role: user
    content: >-
      Is {{output}} polite?
choices: {yes: 1, no: 0, true: 1e-3, 1: 0.5}
"""


class Config(Section):
    judges: dict[str, JudgeSpec] = Field(default_factory=dict)
    evaluators: dict[str, EvaluatorSpec] = Field(default_factory=dict)


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_model(tmp_path / "c.yaml", Config)

    return read


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("judges: {}\nevaluator: {}", "2: evaluator: unknown key; did you mean 'evaluators'?"),
        ("judges:\n  j:\n    modle: m", "3: judges.j.modle: unknown key; did you mean 'model'?"),
        (
            "judges:\n  j:\n    model: m\n    price: {input: 1, ouput: 2}",
            "4: judges.j.price.ouput: unknown key; did you mean 'output'?",
        ),
        ("judges:\n  j: {}", "2: judges.j.model: this key is required"),
        ("judges:\n  j: {model: m, timeout: soon}", "2: judges.j.timeout: 'soon' is not a duration"),
        ("judges:\n  j: {model: m, base_url: localhost:80}", "2: judges.j.base_url: should be an http"),
        ("judges:\n  j: {model: m, api_key_env: sk-abc}", "2: judges.j.api_key_env: should be the name"),
        ("judges: {}\n\njudges: {}", "3: judges: this key is given twice"),
        ("judges:\n\tj: {}", "2: not valid YAML"),
        ("judges: {{x}}", "1: judges: a value that starts with {{ must be in quotes"),
        ("judges: !!python/name:os.system ''", "1: judges: cannot read this value"),
        ("- a", "1: should be a mapping"),
        ("judges: &a {j: *a}", "1: judges.j: more than 100,000 values or 64 levels"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
            "with aliases expanded",
        ),
        ("a: " + "[" * 5_000, "nested more than 64 deep"),
        ("#" * 1_000_001, "larger than 1,000,000 bytes"),
        (b"judges: caf\xe9", "not UTF-8 text"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_in_a_file_is_reported_at_its_line_and_key(read, content, message):
    with pytest.raises(UsageError) as mistake:
        read(content)
    assert message in str(mistake.value).splitlines()[0].partition("c.yaml")[2]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (
            "use: halucination",
            "3: evaluators.e.use: there is no built-in evaluator 'halucination'; did you mean 'hallucination'?",
        ),
        ("use: contains_keyword\nkeywrod: a", "4: evaluators.e.keywrod: unknown key; did you mean 'keyword'?"),
        ("use: contains_keyword", "2: evaluators.e.keyword: this key is required"),
        ("use: coherence\njugde: a", "4: evaluators.e.jugde: unknown key; did you mean 'judge'?"),
        ("use: matches_regex\npattern: '('", "4: evaluators.e.pattern: not a valid regular expression"),
        ("use: json_schema\nschema: {type: text}", "4: evaluators.e.schema: not a valid JSON Schema"),
        ("use: word_overlap\nthreshold: 7", "4: evaluators.e.threshold: should be less than or equal to 1"),
        ("use: json_parsable\njudge: a", "4: evaluators.e.judge: this evaluator calls no judge"),
        (
            "use: coherence\ninput_mapping:\n  ouptut: a",
            "5: evaluators.e.input_mapping.ouptut: the evaluator has no such input; did you mean 'output'?",
        ),
        (
            "use: coherence\ninput_mapping:\n  output: $.a[",
            "5: evaluators.e.input_mapping.output: '$.a[' is not a valid",
        ),
        ("use: coherence\npython: a:b", "4: evaluators.e.python: cannot be used with `use`"),
        ("python: checks.py", "3: evaluators.e.python: should be 'module:name'"),
        ("pyton: a:b", "3: evaluators.e.pyton: unknown key; did you mean 'python'?"),
        ("timeout: 1s", "2: evaluators.e: say what to run"),
        (
            "choices: {a: 1, b: 0}\nmessages:\n- {role: user, content: '{{#a}}'}",
            "5: evaluators.e.messages.0.content: the section",
        ),
        ("metric:\n  choises: {}", "4: evaluators.e.metric.choises: unknown key; did you mean 'choices'?"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_in_an_evaluator_is_reported_at_its_line_and_key(read, entry, message):
    with pytest.raises(UsageError) as mistake:
        read("evaluators:\n  e:\n    " + entry.replace("\n", "\n    "))
    assert f"c.yaml:{message}" in str(mistake.value)


def test_empty_files_byte_order_marks_and_merges_are_read(read, tmp_path):
    content = "judges:\r\n  a: &a {model: m, timeout: 1m}\r\n  b: {<<: *a, model: 2024-05-13}\r\n"

    assert read("# nothing\n") == Config()
    for encoding in ("utf-8-sig", "utf-16"):
        assert read(content.encode(encoding)).judges["b"] == JudgeSpec(model="2024-05-13", timeout=60)
    assert str(located(tmp_path / "c.yaml", ["judges", "b"], "unused")).endswith("c.yaml:3: judges.b: unused")


@pytest.mark.parametrize(
    ("entry", "isolated", "judge_name", "timeout_s"),
    [
        ({"use": "contains_keyword", "keyword": "a"}, False, None, 30),
        ({"use": "matches_regex", "pattern": "a"}, True, None, 30),
        ({"use": "json_schema", "schema": {}}, True, None, 30),
        ({"use": "semantic_similarity"}, True, None, 30),
        ({"use": "criteria", "criteria": "a", "description": "b"}, False, "default", None),
        ({"metric": "m.yaml", "judge": "big", "timeout": "1m"}, False, "big", 60),
        ({"python": "a.b:c", "timeout": "5s", "workers": 2}, True, None, 5),
    ],
)
def test_an_entry_says_how_it_must_run_and_survives_the_trip_to_a_worker(entry, isolated, judge_name, timeout_s):
    spec = EvaluatorSpec.model_validate(entry)

    assert (spec.isolated, spec.judge_name, spec.timeout_s) == (isolated, judge_name, timeout_s)
    assert pickle.loads(pickle.dumps(spec)) == EvaluatorSpec.model_validate(spec.model_dump()) == spec


def test_a_metric_is_the_same_from_a_file_and_inline_and_its_labels_stay_text(read, tmp_path, server):
    (tmp_path / "m.yaml").write_text(METRIC)
    inline = METRIC.replace("\n", "\n      ")
    config = read(f"evaluators:\n  a: {{metric: m.yaml}}\n  b:\n      {inline}\n  c:\n    metric:\n      {inline}")

    built = [build_evaluator(*entry, {"default": server.judge()}, tmp_path) for entry in config.evaluators.items()]

    assert len({evaluator.version for evaluator in built}) == 1
    assert (built[1].choices, built[1].direction) == ({"yes": 1, "no": 0, "true": 0.001, "1": 0.5}, "minimize")
    assert built[2].evaluate(output="Thanks").label == "yes"
    with pytest.raises(UsageError, match="evaluator 'a': there is no judge 'default'"):
        build_evaluator("a", config.evaluators["a"], {}, tmp_path)


def test_the_catalogue_describes_every_built_in():
    assert all(each.description and each.inputs and each.options_schema for each in catalogue().values())
    assert catalogue()["json_schema"].options_schema["required"] == ["schema"]
    assert catalogue()["criteria"].inputs == {"output": True}


def test_a_plain_function_works_undecorated(build):
    evaluator = build("my_checks:short", my_checks="async def short(output): return len(output) < 5")

    assert (evaluator.name, evaluator.is_async, evaluator.evaluate(output="abc").label) == ("mine", True, "true")


@pytest.mark.parametrize(
    ("python", "modules", "message"),
    [
        ("my_checks:f", {}, "there is no module 'my_checks'"),
        ("my_checks:chek", {"my_checks": "def check(): ..."}, "did you mean 'check'"),
        ("my_checks:f", {"my_checks": "f = 1"}, "should be a function or an evaluator"),
        ("my_checks:f", {"my_checks": "\nimport my_absent"}, r"my_checks.py:2: ModuleNotFoundError"),
        ("my_checks:f", {"my_checks": "def f(:"}, "SyntaxError"),
        ("json:f", {"json": "def f(): ..."}, "another module named 'json' is loaded already"),
    ],
)
def test_users_code_that_cannot_be_loaded_is_explained(build, python, modules, message):
    with pytest.raises(UsageError, match=message):
        build(python, **modules)


@pytest.mark.parametrize("keyword", ["404", "007", "+4712345678"])
def test_a_keyword_of_digits_stays_as_written(tmp_path, keyword):
    (tmp_path / "entry.yaml").write_text(f"{{use: contains_keyword, keyword: {keyword}}}")

    assert read_model(tmp_path / "entry.yaml", EvaluatorSpec).options()["keyword"] == keyword


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{use: contains_keyword, keyword: 1.10}", "keyword: .*put it in quotes"),
        (r'{use: matches_regex, pattern: "\bword\b"}', "pattern: .*single quotes"),
    ],
)
def test_an_option_that_yaml_has_changed_is_refused(tmp_path, entry, message):
    (tmp_path / "entry.yaml").write_text(entry)

    with pytest.raises(UsageError, match=message):
        read_model(tmp_path / "entry.yaml", EvaluatorSpec)
