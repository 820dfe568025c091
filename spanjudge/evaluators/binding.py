"""Input mappings: how an evaluator's inputs are read from a record."""

import re
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from enum import Enum, auto
from functools import partial
from typing import Any

from spanjudge.errors import UsageError
from spanjudge.evaluators.result import MissingInput, NotApplicable
from spanjudge.evaluators.values import MISSING, descend, fields_of, is_gap, items

Source = str | Callable[[Any], Any]
InputMapping = Mapping[str, Source]

_ANNOTATION_NAME = re.compile(r"""\W*annotations['"\]]*(?:\.?\[?'([^']+)'|\.?\[?"([^"]+)"|\.([^.\[*]+))""")


class Need(Enum):
    """What an evaluator asks of one input. A record that offers less is skipped."""

    OPTIONAL = auto()
    FIELD = auto()  # The record has the field, even if it is None.
    VALUE = auto()  # It is not None.
    CONTENT = auto()  # Nor is it an empty list.


class Binding:
    """A mapping, compiled once. An input that it leaves out is read from the field of the same name."""

    def __init__(self, inputs: Mapping[str, Need], mapping: InputMapping, *, takes_any: bool) -> None:
        self._takes_any = takes_any
        if takes_any:
            inputs = dict.fromkeys(mapping, Need.VALUE) | dict(inputs)
        unmapped = [name for name in inputs if name not in mapping]
        for name in mapping.keys() - inputs.keys():
            # One mapping may serve several evaluators, so a spare key is fine unless it looks like a typo.
            if meant := get_close_matches(name, unmapped, n=1, cutoff=0.8):
                raise UsageError(f"the evaluator has no input {name!r}; did you mean {meant[0]!r}?")
        self.sources = {name: mapping.get(name, name) for name in inputs}
        self.key = repr((self.sources, inputs, takes_any))  # the same for two that read a record alike
        compiled = {name: compile_source(source) for name, source in self.sources.items()}
        self._readers = [(name, compiled[name][0], need) for name, need in inputs.items()]
        fields = [field for _, field in compiled.values()]
        self.fields = None if takes_any or None in fields else frozenset(filter(None, fields))
        paths = [str(self.sources[name]) for name, (_, field) in compiled.items() if field == "annotations"]
        named = (found[found.lastindex or 0] for path in paths if (found := _ANNOTATION_NAME.match(path)))
        self.annotations = frozenset(named) if paths else None

    def __reduce__(self) -> tuple[object, ...]:
        inputs = {name: need for name, _, need in self._readers}
        return partial(Binding, takes_any=self._takes_any), (inputs, self.sources)

    @property
    def is_plain(self) -> bool:
        """Whether it holds no object of the user's, nor a JSONPath filter or function, whose pattern could hang."""
        return all(type(each) is str and not {"?", "`"} & set(each) for pair in self.sources.items() for each in pair)

    def __call__(self, record: Any) -> dict[str, Any]:
        inputs = fields_of(record) if self._takes_any else {}
        for name, read, need in self._readers:
            value = read(record)
            if type(value) is str:
                inputs[name] = value
            elif value is MISSING or is_gap(value):
                if need is Need.OPTIONAL:
                    inputs.pop(name, None)
                elif value is MISSING or need is not Need.FIELD:
                    raise MissingInput(name, self._place(name))
                else:
                    inputs[name] = None
            elif need is Need.CONTENT and not isinstance(value, Mapping) and items(value) in ([], ()):
                raise NotApplicable(f"missing input {name!r}: an empty list at {self._place(name)}")
            else:
                inputs[name] = value
        return inputs

    def _place(self, name: str) -> str:
        source = self.sources[name]
        return source if isinstance(source, str) else f"the function {getattr(source, '__name__', 'that maps it')}"


def compile_source(source: Source) -> tuple[Callable[[Any], Any], str | None]:
    """A function that reads `source` from a record, and the top-level field that it needs, if that is known."""
    if callable(source):
        return source, None
    if not isinstance(source, str) or not source.strip():
        hint = "; give the mapping itself, not inside another" if isinstance(source, Mapping) else ""
        raise UsageError(f"an input maps to a field, a dotted path, a JSONPath or a function, not {source!r:.80}{hint}")
    if source.startswith("$") or "[" in source or "*" in source:
        from spanjudge.evaluators.jsonpath import compile_jsonpath

        return compile_jsonpath(source)
    keys = tuple(source.split("."))

    def read(record: Any) -> Any:
        return record[source] if type(record) is dict and source in record else descend(record, keys)

    return read, keys[0]
