"""What a judge may see of a record. The rules apply even if they do before storage: older spans may predate them."""

from collections.abc import Iterable, Iterator
from typing import Any

from spanjudge.privacy.redaction import redacted, redactor_at
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.storage.folder import Folder


def redact_for_judge(folder: Folder, evaluator: MonitorEvaluator, records: Iterable[dict[str, Any]]) -> None:
    """Redact the records in place, if the evaluator is known to call a model."""
    if evaluator.calls_a_model:
        redact_records(folder, records)


def redact_records(folder: Folder, records: Iterable[dict[str, Any]]) -> None:
    if redact := redactor_at(folder.path):
        for record in records:
            record.update({name: redacted(value, redact) for name, value in record.items()})


def redacted_prompt(folder: Folder, record: dict[str, Any], prompt: str) -> str:
    """For a prompt that users' code has made of a record that was not redacted."""
    if not (redact := redactor_at(folder.path)):
        return prompt
    for text in _texts(record):  # an anchored pattern matches a value on its own, and not inside a prompt
        if text in prompt and (hidden := redact(text)) != text:
            prompt = prompt.replace(text, hidden)
    return redact(prompt)


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)
