"""`demo`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from spanjudge.cli.serve import DEFAULT_GRPC, DEFAULT_HTTP, run_server

if TYPE_CHECKING:
    from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
    from spanjudge.scheduler.state import State
    from spanjudge.server.front import Running
    from spanjudge.store import Store

ANY_PORT = "127.0.0.1:0"
SCORED_WITHIN_S = 120
TRICKLE_EVERY_S = 8

commands = typer.Typer()


@commands.command()
def demo(
    once: Annotated[bool, typer.Option("--once", help="Print the results and exit.")] = False,
    http: Annotated[str | None, typer.Option(metavar="HOST:PORT", help=f"{DEFAULT_HTTP} if it is free.")] = None,
    grpc: Annotated[str | None, typer.Option(metavar="HOST:PORT", help=f"{DEFAULT_GRPC} if it is free.")] = None,
    data: Annotated[
        Path | None,
        typer.Option(envvar="SPANJUDGE_DATA", metavar="DIR", help="Keep the data here, not in a temporary folder."),
    ] = None,
) -> None:
    """See it work with no key: a sample bot sends traces to a real server, and code evaluators score them."""
    import os
    import shlex
    from functools import partial
    from tempfile import TemporaryDirectory

    # They are meant for the user's own application, and could redirect, sample or turn off the bot's spans.
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        del os.environ[name]
    http = http or (ANY_PORT if once else _if_free(DEFAULT_HTTP))
    grpc = grpc or (ANY_PORT if once else _if_free(DEFAULT_GRPC))
    with TemporaryDirectory(prefix="spanjudge-demo-") as temporary:
        folder = data or Path(temporary)
        config = _config_in(folder)
        where = shlex.join(["--data", str(folder), "--config", str(config)])
        run_server(folder, config, http, grpc, partial(_run, once=once, where=None if once and not data else where))


def _if_free(default: str) -> str:
    import socket

    from spanjudge.server.front import Address

    address = Address.parse(default)
    try:
        socket.create_server((address.host, address.port)).close()
    except OSError:
        return ANY_PORT
    return default


def _config_in(folder: Path) -> Path:
    """The demo's config, copied into the data folder for the user to edit. It marks the folder as the demo's."""
    from importlib.resources import files

    from spanjudge.errors import UsageError
    from spanjudge.storage.layout import DEMO_CONFIG
    from spanjudge.store import Store

    store, config = Store(folder), folder / DEMO_CONFIG
    if not config.exists():
        # Serving another config there would also drop the cursors of the folder's own monitors.
        if store.folder.inbox.progress().last_seq or store.folder.has_server():
            raise UsageError(
                f"{folder} is in use for your own traces, and the demo would mix its own in: "
                "give --data another folder, or leave out --data and SPANJUDGE_DATA"
            )
        config.write_bytes(files("spanjudge.demo").joinpath(DEMO_CONFIG).read_bytes())
    return config


async def _run(running: "Running", *, once: bool, where: str | None) -> None:
    import asyncio
    import os
    import sys
    import webbrowser
    from contextlib import closing

    from spanjudge.cli.output import say
    from spanjudge.demo.results import until_scored
    from spanjudge.demo.traffic import Traffic
    from spanjudge.errors import SpanjudgeError
    from spanjudge.server.tokens import ADMIN_VARIABLE

    front, url = running.front, running.url
    inbox = front.store.folder.inbox
    seq_before = inbox.progress().last_seq
    evaluators = [evaluator for own in front.monitoring.monitors.values() for evaluator in own]
    with closing(Traffic(str(running.grpc), os.environ.get(ADMIN_VARIABLE, "").strip())) as traffic:
        await asyncio.to_thread(traffic.send_history)
        if inbox.progress().last_seq == seq_before:
            raise SpanjudgeError(f"the bot's traces did not reach {running.grpc}")
        try:
            await asyncio.wait_for(until_scored(front.store, front.state, evaluators), SCORED_WITHIN_S)
        except TimeoutError:
            raise SpanjudgeError(f"the traces were not all scored within {SCORED_WITHIN_S} s") from None
        await asyncio.to_thread(_print_results, front.store)
        await asyncio.to_thread(_print_cause, front.store, front.state, evaluators)
        _print_next_steps(where, once=once)
        if once:
            return
        say(f"\nThe UI is at {url}. New conversations keep arriving; Ctrl-C stops the demo.")
        if sys.stdout.isatty():
            await asyncio.to_thread(webbrowser.open, url)
        while True:
            await asyncio.to_thread(traffic.send_conversation)
            await asyncio.sleep(TRICKLE_EVERY_S)


def _print_results(store: "Store") -> None:
    from spanjudge.cli.output import print_table, say
    from spanjudge.demo import results

    say("\nA sample support bot sent its traces over OTLP. Its replies are templates and its clock is simulated.")
    say("Stored: " + ", ".join(f"{count:,} {name}" for name, count in results.totals(store).items()) + ".")
    say("\nMean score, from 0 to 1, for each release of the bot:\n")
    print_table(
        {"evaluator": row["name"], "scope": row["scope"], "scored": row["scored"]}
        | {each["release"]: f"{each['mean']:.2f}" for each in row["means"]}
        for row in results.scores_by_release(store)
    )
    for row in results.flagged(store):
        say(f"\nFlagged by {row['name']} (score {row['score']:.2f}), trace {row['trace_id']}")
        say(f"  customer: {row['input']}\n  bot:      {row['output']}\n  why:      {row['explanation']}")


def _print_cause(store: "Store", state: "State", evaluators: "list[MonitorEvaluator]") -> None:
    from spanjudge.analysis.explain import explain
    from spanjudge.cli.output import say

    for answers in (evaluator for evaluator in evaluators if evaluator.monitor == "answers"):
        found = explain(store.reader, state, answers)
        say("\nWhy did the answers get worse? `spanjudge explain answers` says:")
        say("\n".join(f"  {line}" for line in (found.summary, *(finding.summary for finding in found.findings))))


def _print_next_steps(where: str | None, *, once: bool) -> None:
    from spanjudge.cli.output import say

    say("\nNext:")
    if once:
        say("  browse these results in the UI:  spanjudge demo")
    if where:
        say(f"  see what each monitor did:       spanjudge status {where}")
    say("  score your own application:      spanjudge serve, send it traces, then spanjudge init")
