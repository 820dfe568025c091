"""What a judge may see of a record. The rules apply even if they do before storage: older spans may predate them."""

from collections.abc import Iterable
from typing import Any

from spanjudge.privacy.redaction import redacted, redactor_at
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.storage.folder import Folder
from spanjudge.text import texts_in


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
    for text in texts_in(record):  # an anchored pattern matches a value on its own, and not inside a prompt
        if text in prompt and (hidden := redact(text)) != text:
            prompt = prompt.replace(text, hidden)
    return redact(prompt)
