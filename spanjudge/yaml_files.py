"""YAML 1.2 files read into pydantic models, with every mistake reported as `FILE:LINE: key.path: what is wrong`."""

import re
import typing
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from spanjudge.errors import UsageError, suggestion

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000
MAX_DEPTH = 64
MAX_ERRORS_SHOWN = 10

_TAG = "tag:yaml.org,2002:"
_DIGITS_AS_TEXT = re.compile(r"[0+][0-9]+")  # a code or a phone number; a key that wants a number still reads it as one

Model = TypeVar("Model", bound=BaseModel)
Keys = Sequence[str | int]


class Section(BaseModel):
    """A part of a config file: it does not change, and an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


def read_model(path: Path | str, model: type[Model], *, context: Any = None) -> Model:
    """Read and validate a file. An empty one is an empty mapping. Keys are always text, as written."""
    document = _Document(Path(path))
    try:
        return model.model_validate(document.data(), context=context)
    except ValidationError as invalid:
        # A misspelt key also makes the right one missing: the typo is the cause, so it comes first.
        errors = sorted(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
        lines = [document.at(error["loc"], explain(error, model)) for error in errors[:MAX_ERRORS_SHOWN]]
        raise UsageError("\n".join(lines)) from None


def validated(model: type[Model], values: object, *, prefix: str = "") -> Model:
    """The model from a caller's own values, with mistakes worded as those in a file are."""
    try:
        return model.model_validate(values)
    except ValidationError as invalid:
        problems = [": ".join([*map(str, error["loc"]), explain(error, model)]) for error in invalid.errors()]
        raise UsageError(prefix + "; ".join(problems)) from None


def located(path: Path | str, keys: Keys, message: str) -> UsageError:
    """The error for a mistake at `keys` that was found after the file was read."""
    return UsageError(_Document(Path(path)).at(keys, message))


def explain(error: ErrorDetails, model: type[BaseModel]) -> str:
    """Word one of pydantic's errors for someone who has never heard of pydantic."""
    match error["type"]:
        case "extra_forbidden":
            return "unknown key" + suggestion(str(error["loc"][-1]), _keys_at(model, error["loc"][:-1]))
        case "missing":
            return "this key is required"
        case "value_error":
            return str(error["ctx"]["error"])
        case "string_type" if isinstance(error["input"], int | float):
            return f"should be text, and YAML read it as {error['input']!r}: put it in quotes"
        case "model_type" | "dict_type":
            return f"should be a mapping of keys to values, not {error['input']!r:.60}"
    message = error["msg"].removeprefix("Input ")
    return f"{message[0].lower()}{message[1:]} (got {error['input']!r:.60})"


def _keys_at(annotation: Any, keys: Keys) -> Iterator[str]:
    """The keys that the models in `annotation` allow at a place."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = {field.alias or name: field for name, field in annotation.model_fields.items()}
        if not keys:
            yield from fields
        elif field := fields.get(str(keys[0])):
            yield from _keys_at(field.annotation, keys[1:])
    else:
        for argument in arguments:
            # Containers use up a key; unions and Annotated do not.
            is_container = isinstance(origin, type) and issubclass(origin, Iterable)
            yield from _keys_at(argument, keys[1:] if is_container else keys)


class _Document:
    """A file's syntax tree, which still knows its lines."""

    def __init__(self, path: Path) -> None:
        self.path, self.values = path, 0
        self.yaml = YAML(typ="safe", pure=True)
        try:
            with path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
            if len(content) > MAX_BYTES:
                raise UsageError(f"{path}: the file is larger than {MAX_BYTES:,} bytes")
            self.root: Node | None = self.yaml.compose(content)
        except OSError as error:
            raise UsageError(f"{path}: {error.strerror}") from None
        except MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            began = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
            hint = "; the file has no-break spaces, which are not spaces to YAML" if b"\xc2\xa0" in content else ""
            raise UsageError(f"{path}:{mark.line + 1}: not valid YAML: {error.problem}{began}{hint}") from None
        except YAMLError as error:
            raise UsageError(f"{path}: not UTF-8 text: {str(error).splitlines()[0]}") from None
        except RecursionError:
            raise UsageError(f"{path}: nested more than {MAX_DEPTH} deep") from None

    def data(self) -> Any:
        data = None if self.root is None else self._plain(self.root, ())
        return {} if data is None else data

    def at(self, keys: Keys, message: str) -> str:
        """Prefix a message with the line of the last of `keys` that the file has."""
        node, marked = self.root, self.root
        for key in keys:
            if isinstance(node, MappingNode):
                marked, node = next((pair for pair in node.value if pair[0].value == str(key)), (marked, node))
            elif isinstance(node, SequenceNode) and isinstance(key, int) and key < len(node.value):
                marked = node = node.value[key]
        return self._message(marked, keys, message)

    def _message(self, node: Node | None, keys: Keys, message: str) -> str:
        place = f"{self.path}:{node.start_mark.line + 1 if node else 1}"
        return ": ".join(filter(None, [place, ".".join(str(key) for key in keys if key != "[key]"), message]))

    def _plain(self, node: Node, keys: tuple[str | int, ...]) -> Any:
        self.values += 1
        if self.values > MAX_VALUES or len(keys) > MAX_DEPTH:
            limits = f"more than {MAX_VALUES:,} values or {MAX_DEPTH} levels, with aliases expanded"
            raise UsageError(self._message(node, keys[:2], limits))
        if isinstance(node, MappingNode):
            return self._mapping(node, keys)
        if isinstance(node, SequenceNode):
            return [self._plain(item, (*keys, index)) for index, item in enumerate(node.value)]
        if node.tag in (f"{_TAG}str", f"{_TAG}timestamp", f"{_TAG}value"):
            return node.value
        if node.tag == f"{_TAG}int" and _DIGITS_AS_TEXT.fullmatch(node.value):
            return node.value
        try:
            return self.yaml.constructor.construct_object(node)
        except (YAMLError, ValueError, KeyError):
            raise UsageError(self._message(node, keys, "cannot read this value: put it in quotes")) from None

    def _mapping(self, node: MappingNode, keys: tuple[str | int, ...]) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                raise UsageError(self._message(key, keys, "a value that starts with {{ must be in quotes"))
            if key.value in own:
                raise UsageError(self._message(key, (*keys, key.value), "this key is given twice"))
            plain = self._plain(value, (*keys, key.value))
            if key.tag != f"{_TAG}merge":
                own[key.value] = plain
                continue
            for base in plain if isinstance(plain, list) else [plain]:
                if not isinstance(base, dict):
                    raise UsageError(self._message(key, keys, "<< takes a mapping or a list of mappings"))
                merged = base | merged
        return merged | own
