"""A user's working folder, with its config and data, as tests drive it."""

import asyncio
import io
import json
import subprocess
import textwrap
import time
from contextlib import asynccontextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from spanjudge.analysis.target_status import STAGES
from spanjudge.cli.app import main
from spanjudge.collector.checking import check
from spanjudge.config import load_config
from spanjudge.scheduler.adoption import adopt_served
from spanjudge.scheduler.live_monitors import LiveMonitors
from spanjudge.scheduler.pipeline import running
from spanjudge.server.evaluation import Plan, periodic_tasks
from spanjudge.store import Store
from tests import otlp
from tests.server import COMMAND, Server


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Project:
    def __init__(self, path: Path):
        self.path = path
        self.skew_s = 0  # how far the clock of `store` runs ahead
        self._servers = []

    @cached_property
    def store(self):
        store = Store(self.path / ".spanjudge")
        store.folder.inbox.clock = lambda: time.time() + self.skew_s
        return store

    def write(self, name, text):
        (self.path / name).write_text(textwrap.dedent(text).lstrip("\n"))

    def configure(self, text):
        self.write("spanjudge.yaml", text)

    def send(self, *spans, **options):
        """Store spans as if a receiver had taken them."""
        self.store.write(check(otlp.request(*spans, **options), "spans", "protobuf").entries)

    def send_logs(self, *records):
        self.store.write(check(otlp.logs_request(*records), "logs", "protobuf").entries)

    def sql(self, query, *values):
        return [tuple(row.values()) for row in self.store.rows(query, values)]

    def cli(self, *arguments, code=0):
        """Run a command in this process, and check its exit code, which `code` gives or lists."""
        out, err = io.StringIO(), io.StringIO()
        try:
            with redirect_stdout(out), redirect_stderr(err):
                main([str(argument) for argument in arguments])
        except SystemExit as stop:
            ran = Ran(stop.code or 0, out.getvalue(), err.getvalue())
        assert ran.code in ([code] if isinstance(code, int) else code), ran
        return ran

    def spawn(self, *arguments):
        """Start a command as a process of its own."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([COMMAND, *arguments], cwd=self.path, start_new_session=True, **pipes)

    def serve(self, *arguments, env=None):
        """Start `spanjudge serve` on free ports, and wait until it is healthy."""
        self._servers.append(server := Server(self.path, arguments, env))
        server.start()
        return server

    def ledger(self):
        """The one monitor's ledger, which must add up."""
        (ledger,) = self.cli("status", "--json").json
        for counts in (ledger, *ledger["evaluators"]):
            assert counts["seen"] == sum(counts[stage] for stage in STAGES)
        return ledger

    def monitor(self, *, after_s=0):
        """Move the clock on, then do in this process all that a server's evaluation process would do by then."""

        async def run():
            async with self.evaluation() as step:
                await step(0)

        self.skew_s += after_s
        self.store.writer.catch_up()
        asyncio.run(run())

    @asynccontextmanager
    async def evaluation(self):
        """A server's evaluation process, which keeps its memory until the block ends.

        It yields `step(after_s)`, which evaluates all that is due, moves the clock on, and then gives the pacer, the
        alerts and forwarding a turn each.
        """
        config = load_config(self.path / "spanjudge.yaml", self.store.folder.path)
        evaluators = [evaluator for own in config.all_monitors().values() for evaluator in own]
        async with running(self.store) as engine:
            adopt_served(self.store.folder, evaluators)
            engine.state.start(evaluators)
            live = LiveMonitors(engine, evaluators)
            periodic = periodic_tasks(engine, Plan(evaluators, config.alerts, config.forward), live.evaluators)

            async def step(after_s=60, *, evaluate=True):
                while evaluate and await live.step():
                    await live.finish()
                self.store.writer.catch_up()
                self.skew_s += after_s
                for task, _ in periodic:
                    await task()

            yield step

    def close(self):
        for server in self._servers:
            server.kill()
