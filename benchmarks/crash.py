"""Kills a server's processes at random while it takes, compacts, evaluates, expires and erases spans; then audits.

    python -m benchmarks.crash --rounds 200 --seed 1
    SPANJUDGE_DECODERS=2 python -m benchmarks.crash --rounds 200 --seed 2    # with the pool of decoders

A round is one `kill -9`: of one process, or of all. Senders resend what was not acknowledged, and now and then what
was. The seed fixes the choices; where in its work a process then is also depends on the machine.
"""

import argparse
import itertools
import json
import random
import shutil
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from http.client import HTTPException

import grpc
import psutil

from benchmarks.harness import scratch
from spanjudge.analysis.target_status import STAGES
from spanjudge.collector.checking import check
from spanjudge.collector.grpc_receiver import SERVICES
from spanjudge.storage.inbox import Inbox
from spanjudge.storage.layout import dead_letters
from tests.judge_server import JudgeServer
from tests.otlp import request, span
from tests.project import Project
from tests.server import eventually, is_gone

ROUNDS_PER_FOLDER = 20
TRACES_PER_BATCH = 5
SEND_EVERY_S = 0.1
SETTLE_WITHIN_S = 120

CONFIG = """
    judges: {default: {model: test-judge, base_url: "JUDGE"}}
    evaluators:
      echo: {python: "checks:echo"}
      keyword: {use: contains_keyword, keyword: "1"}
      grounded: {use: hallucination}
    monitors:
      every: {where: "kind = 'LLM'", evaluators: [echo]}
      some: {where: "kind = 'AGENT'", sample: 0.3, evaluators: [keyword]}
      whole: {scope: trace, quiet: 300ms, sample: 0.3, evaluators: [grounded]}
    retention: {spans: 1h}
"""


def batch(number: int, project: str = "live") -> tuple[bytes, bytes]:
    """A few traces of two spans: the request with the children, and the one with their roots."""
    ids, shared = trace_ids(number), {"session_id": f"batch-{number}", "start_ns": 10**18 + number * 10**9}
    children = [span(trace_id=id, span_id=2, parent_id=1, output=str(id), **shared) for id in ids]
    given = {"kind": "AGENT", "span_id": 1, "documents": ["A fact."]}
    roots = [span(trace_id=id, input=f"Question {id}?", output=str(id), **given, **shared) for id in ids]
    return request(*children, project=project), request(*roots, project=project)


def trace_ids(number: int) -> range:
    return range(number * TRACES_PER_BATCH, (number + 1) * TRACES_PER_BATCH)


class Trial:
    """One data folder, its server, and those who use it."""

    def __init__(self, project: Project, seed: str) -> None:
        self.project, self.seed = project, seed
        self.counts: Counter[str] = Counter()
        self.acknowledged: list[int] = []  # batches
        self.erased: set[int] = set()
        self._server = project.serve()
        self._numbers = itertools.count(1)
        self._commands: list[psutil.Process] = []
        self._listening, self._sending, self._ending = (threading.Event() for _ in range(3))
        self._listening.set()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """On leaving, every request has been acknowledged and every erasure has succeeded."""
        with ThreadPoolExecutor(4) as pool:
            users = [pool.submit(self._send, over) for over in (self._over_http, self._over_grpc)]
            users += [pool.submit(self._erase), pool.submit(self._add_old_spans)]
            try:
                yield
            finally:
                self._ending.set()
            for user in users:
                user.result()

    def crash(self, rng: random.Random) -> None:
        self._await_a_moment(rng)
        front = psutil.Process(self._server.process.pid)
        others = [each for each in (*self._server.children(), *self._commands[-1:]) if not is_gone(each)]
        choice, fraction = rng.random(), rng.random()
        if choice < 0.2:
            kind, victims = "all", [front, *others]
        elif choice < 0.3:
            kind, victims = "front", [front]
        elif choice < 0.55:
            kind, victims = "writer", [self._server.writer()]
        else:
            kind, victims = "any other", [others[int(fraction * len(others))]]
        self.counts[f"kills of {kind}"] += 1
        self.counts["kills during an erasure"] += self._is_erasing()
        self._note(f"killing {kind}")
        if front in victims:  # within a request, if possible
            self._sending.clear()
            self._sending.wait(1)
            time.sleep(fraction * 0.005)
            self._listening.clear()
        for victim in victims:
            with suppress(psutil.NoSuchProcess):
                victim.kill()
        if front in victims:
            self._server.process.wait()
            eventually(lambda: all(is_gone(each) for each in others if each not in self._commands))
            self._note(f"the server had logged:\n{self._server.log}")
            self._server.launch()
            self._listening.set()

    def audit(self) -> None:
        project = self.project
        expired = "SELECT count(*) FROM spans WHERE project = 'old'"
        eventually(lambda: project.sql(expired) == [(0,)], SETTLE_WITHIN_S)
        eventually(lambda: not any(ledger["waiting"] for ledger in self._ledgers().values()), SETTLE_WITHIN_S)
        kept = {id for number in set(self.acknowledged) - self.erased for id in trace_ids(number)}
        gone = {id for number in self.erased for id in trace_ids(number)}

        stored = [(int(trace, 16), int(id, 16)) for trace, id in project.sql("SELECT trace_id, span_id FROM spans")]
        _same("spans", stored, [(id, span_id) for id in kept for span_id in (1, 2)])
        rows = project.sql("SELECT name, trace_id, status, score FROM annotations")
        _same("annotations of erased traces", [row for row in rows if int(row[1], 16) in gone], [])
        results: dict[str, list[tuple[int, str, float]]] = {"echo": [], "keyword": [], "grounded": []}
        for name, trace, status, score in rows:
            if int(trace, 16) in kept:
                results[name].append((int(trace, 16), status, score))
        # Samples of one rate are the same traces, so each of the two monitors checks the other.
        sampled = {id for id, *_ in results["keyword"] + results["grounded"]}
        _same("echo", results["echo"], [(id, "ok", id) for id in kept])
        _same("keyword", results["keyword"], [(id, "ok", "1" in str(id)) for id in sampled])
        _same("grounded", [row[:2] for row in results["grounded"]], [(id, "ok") for id in sampled])

        expected = {"every": (2 * len(kept), len(kept)), "some": (2 * len(kept), len(sampled))}
        for monitor, ledger in self._ledgers().items():
            assert ledger["seen"] == sum(ledger[stage] for stage in STAGES), ledger
            assert (ledger["seen"], ledger["scored"]) == expected.get(monitor, (len(kept), len(sampled))), ledger
        assert not dead_letters(project.store.folder.path), "a request became a dead letter"
        assert self._server.stop() == 0
        self.counts.update({"spans kept": len(stored), "spans erased": 2 * len(gone)})
        self.counts["annotations"] += sum(map(len, results.values()))

    def _note(self, event: str) -> None:
        with (self.project.path / "history.log").open("a") as history:
            history.write(f"{time.strftime('%T')} {event.strip()}\n")

    def _ledgers(self) -> dict[str, dict[str, int]]:
        data, config = self.project.path / ".spanjudge", self.project.path / "spanjudge.yaml"
        ledgers = self.project.cli("status", "--json", "--data", data, "--config", config).json
        return {ledger["monitor"]: ledger for ledger in ledgers}

    def _await_a_moment(self, rng: random.Random) -> None:
        """Often soon after a start, which is when the writer compacts and expires, or within an erasure."""
        choice, pause = rng.random(), rng.expovariate(1)
        if choice > 0.15:
            eventually(lambda: self._server.request("GET", "/healthz")[0] == 200)
        if choice > 0.75:
            eventually(self._is_erasing)
        time.sleep(pause * (0.1 if choice > 0.75 else 0.7))

    def _is_erasing(self) -> bool:
        return any(self.project.path.glob(".spanjudge/erasures/*.json"))

    def _send(self, over: Callable[[bytes], bool]) -> None:
        rng = random.Random(f"{self.seed} {over.__name__}")
        while not self._ending.wait(SEND_EVERY_S):
            again = rng.random() < 0.15 and len(self.acknowledged) > 0
            number = rng.choice(self.acknowledged) if again else next(self._numbers)
            for body in batch(number):
                eventually(partial(self._try, over, body))
            if not again:
                self.acknowledged.append(number)

    def _try(self, over: Callable[[bytes], bool], body: bytes) -> bool:
        if not self._listening.wait(1):
            return False
        self._sending.set()
        acknowledged = over(body)
        self.counts["requests not acknowledged"] += not acknowledged
        return acknowledged

    def _over_http(self, body: bytes) -> bool:
        try:
            status, reply = self._server.request("POST", "/v1/traces", body, {"Content-Type": "application/x-protobuf"})
        except (OSError, HTTPException):
            return False
        assert status in (200, 503), reply
        return status == 200

    def _over_grpc(self, body: bytes) -> bool:
        with grpc.insecure_channel(f"127.0.0.1:{self._server.grpc_port}") as channel:
            try:
                channel.unary_unary(f"/{SERVICES['spans']}/Export")(body, timeout=60)
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.UNAVAILABLE:
                    raise
                return False
        return True

    def _erase(self) -> None:
        rng = random.Random(f"{self.seed} erase")
        eventually(lambda: len(self.acknowledged) > 3)
        while not self._ending.wait(0.5):
            doomed = {rng.choice(self.acknowledged), self.acknowledged[-1]}  # the newest is still being evaluated
            where = " OR ".join(f"session_id = 'batch-{number}'" for number in doomed)
            while True:
                with self.project.spawn("delete", "--where", where, "--yes") as command:
                    self._commands.append(psutil.Process(command.pid))
                    said = "".join(command.communicate())
                self._note(f"delete --where {where} exited {command.returncode}: {said}")
                if command.returncode >= 0:
                    break
            assert command.returncode == 0, said
            self.erased |= doomed

    def _add_old_spans(self) -> None:
        """They arrive, by their clock, before the retention's limit, and so share files with spans that must stay."""
        inbox = Inbox(self.project.path / ".spanjudge" / "inbox.db", clock=lambda: time.time() - 7_200)
        while not self._ending.wait(1):
            inbox.put([check(body, "spans", "protobuf").entry for body in batch(next(self._numbers), "old")])
            self.counts["spans expired"] += 2 * TRACES_PER_BATCH


def _same(what: str, found: list[object], expected: list[object]) -> None:
    missing, extra = Counter(expected) - Counter(found), Counter(found) - Counter(expected)
    assert not missing, f"{what}: {missing.total()} missing, such as {list(missing)[:5]}; extra: {list(extra)[:5]}"
    assert not extra, f"{what}: {extra.total()} too many, such as {list(extra)[:5]}"


def run(rounds: int, seed: int) -> Counter[str]:
    """Raises `AssertionError` if a promise was broken. Returns counts of what happened."""
    rng, counts = random.Random(seed), Counter[str]()
    for first in range(0, rounds, ROUNDS_PER_FOLDER):
        with JudgeServer() as judge, scratch() as project:
            project.write("checks.py", "def echo(output): return float(output)")
            project.configure(CONFIG.replace("JUDGE", judge.url))
            trial = Trial(project, f"{seed} {first}")
            try:
                with trial.in_use():
                    for _ in range(min(ROUNDS_PER_FOLDER, rounds - first)):
                        trial.crash(rng)
                trial.audit()
            except Exception as error:
                project.close()
                kept = shutil.copytree(project.path, tempfile.mkdtemp(prefix="crash-"), dirs_exist_ok=True)
                error.add_note(f"in the rounds from {first} on; the data and history.log are in {kept}")
                raise
            counts += trial.counts
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    print(json.dumps(dict(sorted(run(arguments.rounds, arguments.seed).items())), indent=1))
