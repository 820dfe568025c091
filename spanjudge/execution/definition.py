"""How an evaluator travels between processes: as the means to build it, and as what is known of it once built."""

import gc
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from spanjudge.evaluators.binding import Binding
from spanjudge.evaluators.classification import ClassificationEvaluator
from spanjudge.evaluators.evaluator import Evaluator
from spanjudge.evaluators.judge.client import Judge
from spanjudge.evaluators.judge.settings import JudgeSpec
from spanjudge.evaluators.pass_mark import PassMark
from spanjudge.evaluators.spec import EvaluatorSpec, build_evaluator
from spanjudge.execution.sources import Sources, pinned, read_sources
from spanjudge.execution.topic_source import StoredTopics


@dataclass(frozen=True)
class EvaluatorDefinition:
    name: str
    spec: EvaluatorSpec
    judge: JudgeSpec | None
    base_dir: Path
    sources: Sources = field(default_factory=Sources)  # with none, it is built from the files on disk
    data: Path | None = None  # the folder whose topics `use: topic` assigns

    @property
    def account(self) -> str | None:
        """What its spend is recorded under: its judge, or its own name for the judges that a user's code may make."""
        return f"python:{self.name}" if self.spec.python else self.spec.judge_name

    def build(self, clients: dict[str, Judge] | None = None) -> Evaluator:
        """Evaluators built with the same `clients` share one client, and so one limiter, for each judge."""
        clients = {} if clients is None else clients
        if self.spec.judge_name and self.judge and self.spec.judge_name not in clients:
            clients[self.spec.judge_name] = Judge(self.judge, name=self.spec.judge_name)
        spec = pinned(self.spec, self.sources, self.base_dir)
        topics = StoredTopics(self.data, self.name) if self.data else None
        return build_evaluator(self.name, spec, clients, self.base_dir, topics)


@dataclass(frozen=True)
class EvaluatorInfo:
    """What the scheduler knows of an evaluator without running users' code in its own process."""

    version: str
    kind: Literal["code", "llm"]
    direction: str
    fields: frozenset[str] | None
    sources: Sources = field(default_factory=Sources)
    pass_mark: PassMark = field(default_factory=PassMark)
    former_versions: tuple[str, ...] = ()  # under which a folder of format 1 may have its results
    choices: dict[str, float | None] = field(default_factory=dict)
    prompt: list[dict[str, Any]] | None = None  # the template
    holds_judge: bool = False  # whether a user's module makes one of our judges as it is imported
    annotations: frozenset[str] | None = None  # as `Evaluator` has it
    binding: Binding | None = field(default=None, compare=False)  # if another process can bind for it

    @classmethod
    def of(cls, definition: EvaluatorDefinition) -> Self:
        """Builds it in this process."""
        evaluator = definition.build()
        sources = read_sources(definition.spec, definition.base_dir)
        about = (evaluator.version, evaluator.kind, evaluator.direction, evaluator.fields)
        choices, prompt = (
            (evaluator.choices, evaluator.prompt_template.messages)
            if isinstance(evaluator, ClassificationEvaluator)
            else ({}, None)
        )
        holds_judge = bool(definition.spec.python) and any(issubclass(type(each), Judge) for each in gc.get_objects())
        mark, former = PassMark.of(evaluator), evaluator.former_versions
        is_plain = evaluator.binding.is_plain and getattr(evaluator.bind, "__func__", None) is Evaluator.bind
        reads = evaluator.annotations, evaluator.binding if is_plain else None
        return cls(*about, sources, mark, former, choices, prompt, holds_judge, *reads)
