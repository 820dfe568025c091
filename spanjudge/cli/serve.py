"""`serve`."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from spanjudge.cli.options import DEFAULT_DATA, ConfigFile

if TYPE_CHECKING:
    from spanjudge.server.front import Running

DEFAULT_HTTP, DEFAULT_GRPC = "127.0.0.1:4318", "127.0.0.1:4317"

Http = Annotated[str, typer.Option(metavar="HOST:PORT", help="For OTLP over HTTP, the UI and the API.")]
Grpc = Annotated[str, typer.Option(metavar="HOST:PORT", help="For OTLP over gRPC.")]
Folder = Annotated[Path, typer.Option("--data", envvar="SPANJUDGE_DATA", metavar="DIR", help="The data folder.")]

commands = typer.Typer()


@commands.command()
def serve(
    http: Http = DEFAULT_HTTP, grpc: Grpc = DEFAULT_GRPC, data: Folder = Path(DEFAULT_DATA), config: ConfigFile = None
) -> None:
    """Receive traces, run the monitors, and serve the UI."""

    async def until_stopped(_: "Running") -> None:
        import asyncio

        await asyncio.Event().wait()

    run_server(data, config, http, grpc, until_stopped)


def run_server(
    data: Path, config: Path | None, http: str, grpc: str, body: "Callable[[Running], Awaitable[None]]"
) -> None:
    """Serve until `body` returns, or until Ctrl-C or SIGTERM."""
    from spanjudge.errors import require_posix

    require_posix("the server", "use one that runs elsewhere")
    import asyncio
    import gc
    import signal

    import uvloop

    from spanjudge.cli.output import warn
    from spanjudge.processes import log_to_stderr
    from spanjudge.server.front import Address, serving
    from spanjudge.web.app import application

    async def main() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with serving(application, data, config, http=Address.parse(http), grpc=Address.parse(grpc)) as running:
            gc.freeze()  # looking through all that is loaded would hold up requests for 0.1 s
            warn(f"spanjudge is at {running.url} (UI, OTLP/HTTP) and {running.grpc} (OTLP/gRPC); data in {data}")
            tasks = [asyncio.ensure_future(body(running)), asyncio.ensure_future(stop.wait())]
            done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in pending:
                task.cancel()
            for task in done:
                task.result()

    log_to_stderr(data)
    uvloop.run(main())
