"""Models for `use: learned`, from stored results."""

from spanjudge.experiments.training import Trained, stored_examples, train
from spanjudge.workspace.operations import Service, operation


class TrainingService(Service):
    @operation("read")
    def train(self, name: str, *, mapping: dict[str, str] | None = None, positive: str | None = None) -> Trained:
        """Fit a model to the results and people's labels under this name. Nothing is stored."""
        return train(stored_examples(self.workspace.reader, name, mapping=mapping or {}, positive=positive))
