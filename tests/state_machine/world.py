"""The real product in this process: a data folder, the scheduler with its pacer and alerts, the API, and a judge."""

import asyncio
import json
import tempfile
import threading
from contextlib import AsyncExitStack, ExitStack, chdir, suppress
from pathlib import Path
from unittest.mock import patch

import httpx2

from spanjudge.config import load_config
from spanjudge.evaluators.judge import health
from spanjudge.scheduler.backfill import Backfill
from spanjudge.scheduler.state import State
from spanjudge.server.front import Front
from spanjudge.server.monitoring import Monitoring
from spanjudge.storage.inbox import Inbox
from spanjudge.web.site import make_site
from spanjudge.web.workspace import FrontWorkspace
from tests.judge_server import JudgeServer, error, verdict
from tests.otlp import span
from tests.project import Project
from tests.state_machine.model import CALL_USD, DAY_S, KEYWORDS, LAG_LIMIT_S, MAX_WAIT_S, QUIET_S, SCORES, Payment

MONITOR, NAME = "answers", "mentions"
FOLLOW_UP = "apologises"  # a free check and its monitor, which runs on whatever counts as a "no"
REPLY_TOKENS = 100
RULES = {"error rule": "status = 'ERROR'", "feedback rule": "annotations['thumbs'].label = 'down'"}
SPELLINGS = {  # of the two filters
    False: ("kind = 'LLM'", "(KIND='LLM')"),
    True: ("kind = 'LLM' AND attributes['tier'] = 'gold'", "attributes['tier']='gold' and kind='LLM' -- paying"),
}


class World:
    """It takes its config, its clock and the state of its judge from the model, and tells the model what was paid."""

    def __init__(self, model):
        self.model, self.spelling, self.has_allowance = model, 0, False
        self._before_reply = lambda: None
        self._stack = stack = ExitStack()
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(chdir(path))
        stack.enter_context(patch.dict(Inbox.__init__.__kwdefaults__, clock=self._clock))  # commands open their own
        stack.enter_context(patch.object(health, "FIRST_COOL_DOWN_S", 0))  # which goes by the real clock
        self._judge = stack.enter_context(JudgeServer(self._reply))
        self._run = stack.enter_context(asyncio.Runner()).run
        self.project = Project(path)
        self.store = self.project.store
        self.store.folder.inbox.clock = self._clock
        self.versions = {keyword: self._version(keyword) for keyword in KEYWORDS}
        self._evaluation, self._site = AsyncExitStack(), None
        stack.callback(lambda: self._run(self._evaluation.aclose()))
        self.restart()

    def close(self):
        self._stack.close()

    def write_config(self, name, keyword):
        model = self.model
        judge = {"model": "test-judge", "base_url": self._judge.url, "max_tokens": REPLY_TOKENS}
        judge |= {"price": {"input": 0, "output": CALL_USD / REPLY_TOKENS * 1e6}, "limits": {"concurrency": 2}}
        prompt = [{"role": "user", "content": keyword + "|{{input}}|{{output}}"}]
        monitor = {"scope": model.scope, "where": SPELLINGS[model.definition.gold_only][self.spelling]}
        monitor |= {"sample": model.rate, "quiet": QUIET_S, "max_wait": MAX_WAIT_S, "evaluators": [NAME]}
        follow_up = monitor | {"where": f"kind = 'LLM' AND annotations['{NAME}'].label = 'no'", "sample": 1}
        if rules := [{"where": RULES[name], "sample": 1} for name in RULES if name in model.features]:
            monitor["oversample"] = rules
        if "adaptive" in model.features:
            monitor["adaptive"] = True
        config = {
            "judges": {"default": judge},
            "evaluators": {
                NAME: {"messages": prompt, "choices": SCORES},
                FOLLOW_UP: {"use": "contains_keyword", "keyword": "sorry"},
            },
            "monitors": {FOLLOW_UP: follow_up | {"evaluators": [FOLLOW_UP]}} if "follow-up" in model.features else {},
            "budget": {"usd_per_day": model.cap_usd},
        }
        if model.exists:
            config["monitors"][MONITOR] = monitor
            config["alerts"] = {"late": {"monitor": MONITOR, "lag": LAG_LIMIT_S}}
        self.project.write(name, json.dumps(config, indent=1, sort_keys=bool(self.spelling)))

    def restart(self):
        """As a server does at its start and after an edit. Only what is on disk is kept."""
        self._run(self._evaluation.aclose())
        self.write_config("spanjudge.yaml", self.model.definition.keyword)
        self._step = self._run(self._evaluation.enter_async_context(self.project.evaluation()))
        folder = self.store.folder
        front = Front(self.store, State(folder), Monitoring(folder, load_config(None)), None, None, None)
        self._site = self._site or make_site(FrontWorkspace(front))  # once, as it is slow to make
        self._site.state.workspace = FrontWorkspace(front)

    def evaluate(self):
        """Do all that is due, then give the pacer and the alerts a turn."""
        self._run(self._step(0))

    def send(self, calls, roots):
        """Each of `roots` is a call whose trace gets its root now."""
        self.project.send(*map(_model_call, calls), *map(_root, roots))

    def api(self, method, path, **query):
        self._site.state.workspace.forget_totals()

        async def ask():
            async with httpx2.AsyncClient(transport=httpx2.ASGITransport(self._site)) as client:
                return await client.request(method, f"http://localhost/v1{path}", params=query)

        reply = self._run(ask())
        assert reply.status_code == 200, reply.text
        return reply.json()

    def cancel_a_backfill(self, *, at_call):
        """Cancel it while the judge works on that call."""
        evaluators = load_config(None, self.store.folder.path).evaluators_of(MONITOR)
        last, draining = self._judge.calls + at_call, threading.Event()

        async def run():
            task = asyncio.create_task(Backfill(self.store, evaluators, sample=1).run(on_drain=draining.set))

            def hold():
                if self._judge.calls >= last:
                    task.get_loop().call_soon_threadsafe(lambda: task.cancelling() or task.cancel())
                    draining.wait(10)

            self._before_reply = hold
            with suppress(asyncio.CancelledError):
                await task
            self._before_reply = lambda: None

        self._run(run())

    def _clock(self):
        return self.model.now_s

    def _version(self, keyword):
        self.write_config("try.yaml", keyword)
        return load_config(Path("try.yaml")).evaluators_of(MONITOR)[0].version

    def _reply(self, request):
        self._before_reply()
        model, prompt = self.model, None if request.is_test else request.body["messages"][-1]["content"].split("\n")[0]
        if not model.judge_works:
            return error(401, "The key is not valid.")
        keyword, _, output = (prompt or "||").split("|")
        if "blocked" in output:
            return error(403, "Blocked.")
        tokens = min(REPLY_TOKENS, request.body["max_tokens"])
        usd = CALL_USD * tokens / REPLY_TOKENS
        model.paid.append(Payment(prompt, usd, model.now_s // DAY_S, budgeted=not self.has_allowance))
        return verdict("yes" if keyword in output else "no", prompt or "OK", completion_tokens=tokens)


def _start_ns(call):
    return 20_000 * DAY_S * 10**9 + call.turn * 10**9


def _model_call(call):
    return span(
        trace_id=call.trace_id,
        span_id=call.span_id,
        parent_id=1,
        session_id=call.session_id,
        input=call.target,
        output=call.output,
        status="ERROR" if call.answer == "failed" else "OK",
        attributes={"tier": "gold" if call.gold else "free"},
        start_ns=_start_ns(call),
    )


def _root(call):
    ids = {"trace_id": call.trace_id, "span_id": 1, "session_id": call.session_id}
    start_ns = _start_ns(call) - 1 if call.scope == "session" else _start_ns(call) - call.turn * 10**9
    return span("handle", kind="CHAIN", input=call.target, start_ns=start_ns, end_ns=start_ns + 10**12, **ids)
