"""What users, their traffic, the judge and the clock do to a running monitor, in any order."""

from dataclasses import replace

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from spanjudge.storage.annotations import Annotation
from tests.state_machine.checks import Checks
from tests.state_machine.model import AMPLE_USD, BAD_ANSWERS, CALL_USD, DAY_S, KEYWORDS, SCORES, TEXTS, TIGHT_USD, Model
from tests.state_machine.world import MONITOR, NAME, World

rates = st.sampled_from([1, 0.5, 0.75])
answers = st.sampled_from(TEXTS + BAD_ANSWERS)
picks = st.integers(0, 20)  # counted from the newest
pauses = st.sampled_from([20, 1, 400])  # seconds until the next step: past the quiet time, not yet, past `max_wait`

with_monitor = precondition(lambda self: self.model.exists)


class Steps(RuleBasedStateMachine):
    world = None

    @initialize(
        scope=st.sampled_from(["trace", "session", "span"]),
        rate=rates,
        cap=st.sampled_from([TIGHT_USD, AMPLE_USD]),
        features=st.sets(st.sampled_from(["error rule", "adaptive", "feedback rule", "follow-up"]), max_size=2),
    )
    def start(self, scope, rate, cap, features):
        self.model = Model(scope, rate, cap, features)
        self.world, self._shed = World(self.model), None
        self.send([(text, gold) for text in TEXTS[:2] for gold in (True, False)], rootless=False, then_s=20)

    def teardown(self):
        if self.world:
            self.world.close()

    @invariant()
    def check(self):
        self.checks.run()

    @rule(
        calls=st.lists(st.tuples(answers, st.booleans()), min_size=1, max_size=4), rootless=st.booleans(), then_s=pauses
    )
    def send(self, calls, rootless, then_s):
        self._begin_conversations(calls, rootless=rootless)
        self._pass(then_s)

    @rule(calls=st.lists(st.tuples(picks, answers, st.booleans()), min_size=1, max_size=4), then_s=pauses)
    def send_late(self, calls, then_s):
        """Conversations go on, which changes their answers. A root that was missing comes too."""
        model, roots = self.model, []
        sent = [model.receive(_pick(model.conversations, pick), answer, gold) for pick, answer, gold in calls]
        for call in sent:
            if model.scope == "session" or call.conversation in model.rootless:
                roots.append(call)
                model.rootless.discard(call.conversation)
        self.world.send(sent, roots)
        self._pass(then_s)

    @precondition(lambda self: self.model.cap_usd == TIGHT_USD)
    @rule(days=st.sampled_from([1.5, 4]), then_s=pauses)
    def spend_the_budget(self, days, then_s):
        count = int(days * TIGHT_USD / CALL_USD)
        self.send([(TEXTS[n % len(TEXTS)], n % 4 > 0) for n in range(count)], rootless=False, then_s=then_s)

    @rule(keyword=st.sampled_from(KEYWORDS[::-1]), gold_only=st.booleans(), rate=rates, then_s=pauses)
    def edit(self, keyword, gold_only, rate, then_s):
        """This also makes the monitor again, if it was deleted."""
        self._adopt(replace(self.model.definition, keyword=keyword, gold_only=gold_only), rate, then_s)

    @precondition(lambda self: len(self.model.adopted) > 1 or not self.model.exists)
    @rule(then_s=pauses)
    def revert(self, then_s):
        self._adopt(self.model.adopted[-2 if self.model.exists else -1], self.model.rate, then_s)

    @with_monitor
    @rule(then_s=pauses)
    def reformat(self, then_s):
        self.world.spelling = 1 - self.world.spelling
        self.world.restart()
        self._pass(then_s)

    @with_monitor
    @rule(then_s=pauses)
    def pause_or_resume(self, then_s):
        self.model.paused = not self.model.paused
        self.world.api("POST", f"/monitors/{MONITOR}/{'pause' if self.model.paused else 'resume'}")
        self._pass(then_s)

    @with_monitor
    @rule(keyword=st.sampled_from(KEYWORDS[::-1]))
    def try_another_prompt(self, keyword):
        self.world.write_config("try.yaml", keyword)
        now = self.world.versions[self.model.definition.keyword]
        if keyword != self.model.definition.keyword and self.checks.report["n"]:
            self._paid_command("diff", MONITOR, "--config", "try.yaml", "--against", now)
        self._pass(1)

    @rule(pick=picks, label=st.sampled_from(list(SCORES)))
    def label(self, pick, label):
        self.model.labels[self._annotate(pick, NAME, label)] = label
        self._pass(1)

    @precondition(lambda self: "feedback rule" in self.model.features)
    @rule(pick=picks, then_s=pauses)
    def thumbs_down(self, pick, then_s):
        self.model.complain(self._annotate(pick, "thumbs", "down"))
        self._pass(then_s)

    @with_monitor
    @rule(rate=rates, hand_picked=st.booleans(), allowance=st.sampled_from([None, 100, 2 * CALL_USD]))
    def backfill(self, rate, hand_picked, allowance):
        options = ["--where", "attributes['tier'] = 'gold'"] if hand_picked else []
        finished = self._paid_command("backfill", MONITOR, "--sample", rate, *options, allowance=allowance)
        if not hand_picked:
            self.model.backfill(rate, finished=finished)
        self._pass(1)

    @with_monitor
    @rule(at_call=st.integers(1, 3))
    def cancel_a_backfill(self, at_call):
        self.world.cancel_a_backfill(at_call=at_call)
        self.model.backfill(1, finished=False)
        self._pass(1)

    @with_monitor
    @rule(then_s=pauses)
    def delete_the_monitor(self, then_s):
        self.model.delete()
        self.world.restart()
        self._pass(then_s)

    @rule(then_s=pauses)
    def break_or_mend_the_judge(self, then_s):
        self.model.judge_works = not self.model.judge_works
        self._pass(then_s)

    @rule(by_s=st.sampled_from([700, DAY_S, -3_600]))
    def step_the_clock(self, by_s):
        self.model.now_s += min(by_s, 0)
        self._pass(max(by_s, 1))

    @rule(meanwhile=st.lists(st.tuples(answers, st.booleans()), max_size=3), then_s=pauses)
    def restart(self, meanwhile, then_s):
        self._begin_conversations(meanwhile, rootless=False)
        self.world.restart()
        self._pass(then_s)
        if self.model.exists:
            self.checks.the_commands_and_the_api_agree()

    def _begin_conversations(self, calls, *, rootless):
        model = self.model
        sent = [model.receive(len(model.conversations) + 1, answer, gold) for answer, gold in calls]
        if rootless and model.scope == "trace":
            model.rootless.add(sent[0].conversation)
        self.world.send(sent, [call for call in sent if call.conversation not in model.rootless])

    def _annotate(self, pick, name, label):
        """As a person. Returns the target."""
        scope, (call, *_) = self.model.scope, self.model.calls[_pick(self.model.calls, pick)]
        ids = {id: getattr(call, id) for id in (("trace_id", "span_id") if scope == "span" else [f"{scope}_id"])}
        self.world.store.annotate([Annotation(name=name, scope=scope, annotator="human", label=label, **ids)])
        return call.target

    def _adopt(self, definition, rate, then_s):
        self.model.adopt(definition, rate, waiting=self.checks.unfinished())
        self.world.restart()
        self._pass(then_s)

    def _paid_command(self, *arguments, allowance=None):
        """Returns whether it got to the end. Only a broken judge or the want of money may stop it."""
        model, before = self.model, self.model.spent_usd()
        self.world.has_allowance = allowance is not None
        ran = self.world.project.cli(*arguments, *(["--max-usd", allowance] if allowance else []), code=(0, 1, 3))
        self.world.has_allowance = False
        spent = model.spent_usd() - before
        assert allowance is None or spent <= allowance
        could_go_on = model.judge_works and spent + CALL_USD <= allowance if allowance else model.can_judge
        assert ran.code != 3 or not could_go_on or "unknown on 0 targets" in ran.out, ran
        assert ran.code != 1 or "failed" in ran.out + ran.err, ran
        return ran.code != 3

    def _pass(self, seconds):
        """The scheduler gets a turn now, and two after so long: one for the judge, and one for what it triggers."""
        model = self.model
        self.world.evaluate()
        model.now_s += seconds
        self.world.evaluate()
        self.world.evaluate()
        self.checks = Checks(model, self.world)
        if model.exists:
            self._follow_the_pacer(*self.checks.ledger["evaluators"])
        model.work(seconds)

    def _follow_the_pacer(self, ledger):
        """It may lower rates as it likes if money is short, but never to nothing, and the ledger must say so."""
        model = self.model
        if model.unseen:
            rate, configured = ledger["sample"], 0 if model.paused else model.rate
            assert rate == configured or (model.cap_usd == TIGHT_USD and 0 < rate < configured)
            model.look(rate)
        if ledger["shed"] not in (None, self._shed):
            assert model.cap_usd == TIGHT_USD
            self._shed = ledger["shed"]
            model.thin(self._shed["rate"])


def _pick(items, from_newest):
    return list(items)[-1 - from_newest % len(items)]
