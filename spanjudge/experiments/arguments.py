"""Calling users' functions with what their parameters name."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from spanjudge.errors import UsageError


class Arguments(dict[str, Any]):
    """Everything at once, for a function that takes one argument: `args.output` or `args["output"]`."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(
                f"there is no {name!r} among the arguments: {', '.join(map(str, self.keys()))}"
            ) from None


class GuardedArguments(Arguments):
    """For a lone parameter such as `x`, whose author may mean the output: `"sorry" not in x` must not just pass."""

    def _refuse(self, *_: object) -> NoReturn:
        raise UsageError("the lone parameter holds all the arguments: read its `.output`, or name it `output`")

    __len__ = __iter__ = __eq__ = __ne__ = __str__ = _refuse

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or self._refuse()


class ByName:
    """Passes each parameter the field of its name. A lone parameter that names no field gets `otherwise(fields)`."""

    def __init__(self, function: Callable[..., Any], otherwise: Callable[[Mapping[str, Any]], Any]) -> None:
        self._function, self._otherwise = function, otherwise
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:  # Some built-ins, such as str, do not tell.
            parameters = [inspect.Parameter("_", inspect.Parameter.POSITIONAL_ONLY)]
        if [each.kind for each in parameters] == [inspect.Parameter.VAR_POSITIONAL]:
            parameters = [inspect.Parameter("_", inspect.Parameter.POSITIONAL_ONLY)]
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._names = [each.name for each in named]
        self._required = [each.name for each in named if each.default is each.empty]
        self._positional = [each.name for each in named if each.kind is each.POSITIONAL_ONLY]

    def __call__(self, fields: Mapping[str, Any]) -> Any:
        given = self.arguments(fields)
        return self._function(*[given.pop(name) for name in self._positional if name in given], **given)

    def arguments(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        given = dict(fields) if self._takes_any else {name: fields[name] for name in self._names if name in fields}
        for name in self._required:
            if name in given:
                continue
            if len(self._required) > 1:
                raise UsageError(f"there is nothing for the parameter {name!r}; there is {', '.join(map(str, fields))}")
            given[name] = self._otherwise(fields)
        return given
