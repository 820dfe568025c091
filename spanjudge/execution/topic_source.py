"""A folder's topics as a model, which follows each refit and erasure."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from spanjudge.evaluators.topic_model import TopicModel
    from spanjudge.storage.topics import TopicStore


class StoredTopics:
    def __init__(self, data: Path, name: str) -> None:
        self._data, self._name = data, name
        self._revision: int | None = None
        self._model: TopicModel | None = None

    @cached_property
    def _store(self) -> "TopicStore":
        from spanjudge.storage.topics import TopicStore  # storage would double the start of every worker

        return TopicStore(self._data)

    def model(self) -> "TopicModel | None":
        from spanjudge.evaluators.topic_model import TopicModel

        if (fit := self._store.fit(self._name)) and fit.revision != self._revision:
            fit, topics, examples = self._store.read(self._name)
            labels = {topic.id: topic.label for topic in topics}
            model = TopicModel.of_examples(fit.of, fit.embedder, fit.judge, labels, examples)
            self._revision, self._model = fit.revision, model if model.centres else None
        return self._model

    def redactor(self) -> Callable[[str], str] | None:
        from spanjudge.privacy.redaction import redactor_at

        return redactor_at(self._data)
