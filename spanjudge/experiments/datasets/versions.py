"""Datasets as users make and read them. The workspace keeps their versions."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from spanjudge.experiments.database import StoreLike, open_store, read_back, to_json
from spanjudge.experiments.datasets.examples import FIELDS, Example, ExampleSource, Keys, read_examples
from spanjudge.experiments.display import frame

if TYPE_CHECKING:
    import pandas as pd

    from spanjudge.store import Store


class ExampleRow(NamedTuple):
    """An example as it is stored."""

    id: str
    trace_id: str | None
    content: Annotated[str, read_back(lambda content: Example(id="", trace_id=None, **content).record())]  # JSON

    @classmethod
    def of(cls, example: Example) -> "ExampleRow":
        given, expected, metadata = map(to_json, (example.input, example.expected, example.metadata))
        return cls(example.id, example.trace_id, f'{{"input":{given},"expected":{expected},"metadata":{metadata}}}')

    def example(self) -> Example:
        return Example(id=self.id, trace_id=self.trace_id, **json.loads(self.content))


@dataclass(frozen=True)
class Dataset:
    """One version of a dataset."""

    name: str
    version: int
    description: str | None
    examples: tuple[Example, ...] = field(repr=False)
    store: "Store" = field(repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.examples)

    def __iter__(self) -> Iterator[Example]:
        return iter(self.examples)

    def __getitem__(self, position: int) -> Example:
        return self.examples[position]

    def rows(self) -> list[dict[str, Any]]:
        return [{name: example[name] for name in FIELDS} for example in self]

    def to_dataframe(self) -> "pd.DataFrame":
        return frame(self.rows())


@dataclass(frozen=True)
class Addition:
    """What a change to a dataset did. If it did nothing, `version` is the one there already was."""

    dataset: str
    version: int
    added: int
    changed: int
    unchanged: int
    without_input: int = 0  # traces that were left out
    removed: int = 0


def create_dataset(
    name: str,
    examples: ExampleSource,
    *,
    description: str | None = None,
    input_keys: Keys = None,
    expected_keys: Keys = None,
    store: StoreLike = None,
) -> Dataset:
    """Store examples from a list, a DataFrame or a file as the whole of the dataset's next version.

    The same examples again give the same version, so a script can do this each time that it runs.
    """
    read = read_examples(examples, input_keys=input_keys, expected_keys=expected_keys)
    return _save(name, read, description, open_store(store))


def stored_in(store: "Store", examples: "Dataset | Sequence[Example]") -> Dataset:
    """The examples as a dataset of this store, so that an experiment can name what it ran on."""
    if isinstance(examples, Dataset) and examples.store.location == store.location:
        return examples
    digest = hashlib.blake2b(to_json([example.id for example in examples]).encode(), digest_size=4).hexdigest()
    return _save(f"inline-{digest}", list(examples), None, store)


def _save(name: str, examples: Sequence[Example], description: str | None, store: "Store") -> Dataset:
    saved = store.workspace.datasets.save(name, [*map(ExampleRow.of, examples)], description)
    kept = tuple(example for example in examples if example.trace_id not in saved.erased_traces)
    return Dataset(name, saved.version, saved.description, kept, store)


def add_examples(
    name: str,
    examples: ExampleSource,
    *,
    input_keys: Keys = None,
    expected_keys: Keys = None,
    replace: bool = False,
    based_on: int | None = None,
    store: StoreLike = None,
) -> Addition:
    """Make a version with these examples as well, and the dataset if need be. One with a known id replaces the old.

    With `replace`, the dataset's other examples are removed. Given the version that they are `based_on`, it is refused
    if it would undo a later change.
    """
    rows = [*map(ExampleRow.of, read_examples(examples, input_keys=input_keys, expected_keys=expected_keys))]
    return open_store(store).workspace.datasets.extend(name, rows, replace=replace, based_on=based_on)


def get_dataset(name: str, version: int | None = None, *, store: StoreLike = None) -> Dataset:
    """A version of a dataset; by default the latest."""
    store = open_store(store)
    found = store.workspace.datasets.version(name, version)
    examples = tuple(row.example() for row in store.workspace.datasets.examples(name, found["version"]))
    return Dataset(name, found["version"], found["description"], examples, store)
