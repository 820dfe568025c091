"""The evaluator that gives a trace one of the topics that `spanjudge topics` has found."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from spanjudge.evaluators.binding import Need
from spanjudge.evaluators.evaluator import Evaluator
from spanjudge.evaluators.judge.client import Judge
from spanjudge.evaluators.result import EvaluationError, EvaluationResult, NotApplicable
from spanjudge.text import as_text

if TYPE_CHECKING:
    from spanjudge.evaluators.topic_model import TopicModel

TEXT_FIELDS = ("input", "output")


class TopicSource(Protocol):
    def model(self) -> "TopicModel | None":
        """As it is now."""

    def redactor(self) -> Callable[[str], str] | None: ...


class Topic(Evaluator):
    """The nearest topic that `spanjudge topics` has found under this evaluator's name, or `new`."""

    NAME = "topic"

    def __init__(self, model: Judge | None = None, *, of: str = "input", source: TopicSource | None = None) -> None:
        """The topics are no part of the version: a refit labels the stored traces again itself."""
        self._of, self._source = of, source
        super().__init__(
            self._ask if model else self._assign,
            name=self.NAME,
            direction="neutral",
            description=self.__doc__ or "",
            inputs={"text": Need.VALUE},
            identity=[self.NAME, of],
            judge=model,
        )

    @classmethod
    def bound(cls, model: Judge | None = None, *, of: str = "input", source: TopicSource | None = None) -> Evaluator:
        path = of if of in TEXT_FIELDS else f"annotations.{of}.explanation"
        return cls(model, of=of, source=source).replace(input_mapping={"text": path})

    def _assign(self, text: Any) -> EvaluationResult:
        from spanjudge.evaluators.topic_model import embed_here

        model, text = self._ready(text)
        return EvaluationResult(label=model.assign(embed_here(model.embedder, [text]))[0])

    async def _ask(self, text: Any) -> EvaluationResult:
        from spanjudge.evaluators.topic_model import embed_by_judge

        assert self.judge
        embedded = await embed_by_judge(self.judge, [self._ready(text)[1]])
        return EvaluationResult(label=self._ready(text)[0].assign(embedded)[0])  # an erasure may have come in between

    def _ready(self, text: Any) -> "tuple[TopicModel, str]":
        from spanjudge.evaluators.topic_model import prepared

        if self._source is None:
            raise EvaluationError("topics are kept in a data folder, so only a monitor can assign them")
        if (model := self._source.model()) is None:
            raise NotApplicable("there are no topics of this name, or their traces are gone; run `spanjudge topics`")
        if model.of != self._of:
            raise EvaluationError(f"the topics are of {model.of}, so the evaluator needs `of: {model.of}`")
        if (self.judge and self.judge.model) != (model.judge and model.embedder):
            wanted = f"`judge: {model.judge}`" if model.judge else "no judge"
            raise EvaluationError(f"the topics were made with {model.embedder}, so the evaluator needs {wanted}")
        if not (text := prepared(as_text(text), self._source.redactor())):
            raise NotApplicable("the text is empty")
        return model, text
