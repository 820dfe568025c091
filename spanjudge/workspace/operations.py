"""Operations: methods that are written once, for a folder, and that a client can have a server run."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, wraps
from importlib import import_module
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Any, TypeVar, cast, get_origin, get_type_hints

from spanjudge.errors import UsageError

if TYPE_CHECKING:
    from pydantic import BaseModel

    from spanjudge.collector.server_spec import Right
    from spanjudge.workspace.workspace import Workspace

Method = TypeVar("Method", bound=Callable[..., Any])

_OPERATIONS: dict[str, "Operation"] = {}


class Service:
    """The operations of one area."""

    def __init__(self, workspace: "Workspace") -> None:
        self.workspace = workspace


@dataclass(frozen=True)
class Operation:
    method: Callable[..., Any]
    right: "Right"
    catch_up: bool
    in_front: bool
    time_limit: bool

    @property
    def service(self) -> str:
        return self.method.__module__.rpartition(".")[2]

    @property
    def name(self) -> str:
        return f"{self.service}/{self.method.__name__}"

    @property
    def streams(self) -> bool:
        """Whether it returns `Iterator[pa.Table]`, which travels as an Arrow stream."""
        return get_origin(self._hints["return"]) is Iterator

    @cached_property
    def request(self) -> "type[BaseModel]":
        """Its parameters, as the body of a request."""
        _, *parameters = inspect.signature(self.method).parameters.values()
        fields = {
            each.name: (self._hints[each.name], ... if each.default is each.empty else each.default)
            for each in parameters
        }
        return self._model("Request", fields)

    @cached_property
    def reply(self) -> "type[BaseModel]":
        """What it returns, as `data` in the body of a reply."""
        return self._model("Reply", {"data": (self._hints["return"], ...)})

    def run(self, workspace: "Workspace", /, *arguments: Any, **named: Any) -> Any:
        """Call it on a folder's workspace."""
        for value in (*arguments, *named.values()):
            if isinstance(value, int) and not -(2**63) <= value < 2**63:  # which no database takes
                raise UsageError(f"the number {value} is too large")
        if self.right == "admin":  # some of an admin's only look
            workspace.store.folder.require_local()
        elif self.right != "read":
            workspace.store.folder.require_writable()
        if self.catch_up:
            workspace.catch_up()
        service = getattr(inspect.getmodule(self.method), self.method.__qualname__.partition(".")[0])
        return self.method(service(workspace), *arguments, **named)

    @cached_property
    def _hints(self) -> dict[str, Any]:
        return get_type_hints(self.method, include_extras=True)

    def _model(self, suffix: str, fields: dict[str, Any]) -> "type[BaseModel]":
        from pydantic import ConfigDict, create_model

        config = ConfigDict(
            extra="forbid", ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="strings"
        )
        title = "".join(filter(str.isalnum, self.name.title()))
        model: type[BaseModel] = create_model(title + suffix, __config__=config, **fields)
        return model


def operation(
    right: "Right", *, catch_up: bool = True, in_front: bool = False, time_limit: bool = False
) -> Callable[[Method], Method]:
    """Make a service's method one that a client with this right may call.

    Its type hints must resolve at run time, to types that pydantic can read and write. A client chooses every argument,
    so none may name a file, a module or an address. It must be safe to kill, and to run again.

    With `catch_up`, it sees all that was acknowledged before the call. A server runs it in a worker process, unless it
    is `in_front`: quick, and in need of the server's own state. With `time_limit`, the worker is killed once the whole
    call has taken `server.query_timeout`; otherwise that limit holds for each of its queries.
    """

    def decorate(method: Method) -> Method:
        found = Operation(method, right, catch_up, in_front, time_limit)
        _OPERATIONS[found.name] = found

        @wraps(method)
        def call(service: Service, /, *arguments: Any, **named: Any) -> Any:
            if client := service.workspace.client:
                _, *given = inspect.signature(method).bind(service, *arguments, **named).arguments.items()
                return client.call(found, dict(given))
            return found.run(service.workspace, *arguments, **named)

        return cast(Method, call)

    return decorate


def local_only(reason: str) -> Callable[[Method], Method]:
    """Mark a service's method as one that has no route. A client refuses it with this reason."""

    def decorate(method: Method) -> Method:
        @wraps(method)
        def call(service: Service, /, *arguments: Any, **named: Any) -> Any:
            if url := service.workspace.store.url:
                raise UsageError(f"this cannot be done through {url}: {reason}")
            return method(service, *arguments, **named)

        return cast(Method, call)

    return decorate


def find_operation(name: str) -> Operation:
    """This loads only its own service."""
    import_module(f"{__package__}.{name.partition('/')[0]}")
    return _OPERATIONS[name]


def all_operations() -> list[Operation]:
    for module in iter_modules(import_module(__package__).__path__):
        import_module(f"{__package__}.{module.name}")
    return sorted(_OPERATIONS.values(), key=lambda each: each.name)
