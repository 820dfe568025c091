"""Metric files as typed source code: Python classes, and TypeScript factories that call a server."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from spanjudge.errors import UsageError
from spanjudge.evaluators.binding import Need
from spanjudge.evaluators.classification import input_needs, pascal_case
from spanjudge.evaluators.metric import Metric, read_metric
from spanjudge.yaml_files import located

NOTICE = "Written by `spanjudge compile`. Edit the metric files, not this."

_TYPESCRIPT_CLIENT = Path(__file__).with_name("client.ts")
_PYTHON_HEADER = f'''"""{NOTICE}"""

from typing import Required, TypedDict

from pydantic import JsonValue

from spanjudge.evaluators import Metric, MetricEvaluator
'''


def read_metrics(paths: Sequence[Path]) -> list[Metric]:
    """Check metric files, and the YAML files in folders. Raises one UsageError with the mistakes of all of them."""
    metrics: dict[str, tuple[Path, Metric]] = {}
    mistakes = []
    for file in dict.fromkeys(_files(paths)):
        try:
            metric = read_metric(file)
            first, _ = metrics.setdefault(pascal_case(metric.name), (file, metric))
            if first != file:
                raise located(file, ["name"], f"{first} has this name too")
        except UsageError as mistake:
            mistakes.append(str(mistake))
    if mistakes:
        raise UsageError("\n".join(mistakes))
    return [metric for _, metric in metrics.values()]


def write_modules(metrics: Sequence[Metric], folder: Path) -> list[Path]:
    """Write `metrics.py` and `metrics.ts`. A file there that this did not write is left alone, with an error."""
    typescript_header = f"// {NOTICE}\n\n{_TYPESCRIPT_CLIENT.read_text(encoding='utf-8')}"
    sources = {
        folder / "metrics.py": "".join([_PYTHON_HEADER, *map(_python, metrics)]),
        folder / "metrics.ts": "".join([typescript_header, *map(_typescript, metrics)]),
    }
    for path in sources:
        if path.exists() and NOTICE.encode() not in path.read_bytes():
            raise UsageError(f"{path} was not written by spanjudge compile: move it, or choose another --out")
    folder.mkdir(parents=True, exist_ok=True)
    for path, source in sources.items():
        path.write_text(source, encoding="utf-8")
    return list(sources)


def _files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        files = (
            [each for each in path.iterdir() if each.suffix.lower() in (".yaml", ".yml")] if path.is_dir() else [path]
        )
        if not files:
            raise UsageError(f"{path} holds no .yaml file")
        yield from sorted(files)


def _python(metric: Metric) -> str:
    name, config = pascal_case(metric.name), f"{metric.name.upper()}_CLASSIFICATION_EVALUATOR_CONFIG"
    settings = "".join(f"        {key!r}: {value!r},\n" for key, value in metric.model_dump().items())
    fields = "".join(
        f"        {key!r}: {'JsonValue' if need is Need.OPTIONAL else 'Required[JsonValue]'},\n"
        for key, need in input_needs(metric.template, metric.inputs).items()
    )
    return f"""

{config} = Metric.model_validate(
    {{
{settings}    }}
)

{name}EvaluationRecord = TypedDict(
    "{name}EvaluationRecord",
    {{
{fields}    }},
    total=False,
)


class {name}Evaluator(MetricEvaluator):
    {metric.description!r}

    METRIC = {config}


create_{metric.name}_evaluator = {name}Evaluator
"""


def _typescript(metric: Metric) -> str:
    name, config = pascal_case(metric.name), f"{metric.name.upper()}_CLASSIFICATION_EVALUATOR_CONFIG"
    settings = {
        "name": metric.name,
        "description": metric.description,
        "optimizationDirection": metric.optimization_direction,
        "template": metric.template.messages,
        "choices": metric.choices,
    }
    fields = "".join(
        _comment(metric.inputs[key].description if key in metric.inputs else "", "  ")
        + f"  {json.dumps(key)}{'?' if need is Need.OPTIONAL else ''}: JsonValue;\n"
        for key, need in input_needs(metric.template, metric.inputs).items()
    )
    return f"""
export const {config} = {json.dumps(settings, indent=2)} as const;

export type {name}Label = {" | ".join(map(json.dumps, metric.choices))};

export type {name}EvaluationRecord = {{
{fields}}};

{_comment(metric.description, "")}export function create{name}Evaluator<RecordType = {name}EvaluationRecord>(
  options: EvaluatorOptions = {{}},
): Evaluator<RecordType, {name}Label> {{
  return remoteEvaluator({config}.name, options);
}}
"""


def _comment(text: str, indent: str) -> str:
    text = " ".join(text.split()).replace("*/", "* /")
    return f"{indent}/** {text} */\n" if text else ""
