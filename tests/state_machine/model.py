"""What a user may expect of one monitor, from the docs alone. It imports nothing of the product.

The docs leave a few choices open, such as how much of a backlog an edit takes over or how far a cancelled backfill got.
So the model does not fix each target's sample rate: it keeps the least that is owed and the most that is allowed.
"""

import hashlib
from collections import defaultdict
from dataclasses import dataclass, field

QUIET_S, MAX_WAIT_S, LAG_LIMIT_S, DAY_S = 10, 300, 600, 86_400
CALL_USD = 0.125
TIGHT_USD, AMPLE_USD = 12 * CALL_USD, 1_000  # daily caps
ADAPTIVE_FLOOR = 0.4  # of the mean rate
LEARNS_FROM = 50  # targets; with fewer, an adaptive sample is a plain one
KEYWORDS = ("refund", "sorry", "today")  # each version of the prompt asks for one
SCORES = {"yes": 1, "no": 0}

TEXTS = ("a refund", "sorry", "sorry, a refund today")
BAD_ANSWERS = ("empty", "failed", "unrecorded", "blocked")


@dataclass(frozen=True)
class Definition:
    """What makes a sample: a version of the prompt, and a filter."""

    keyword: str = KEYWORDS[0]
    gold_only: bool = False


@dataclass(frozen=True)
class Call:
    """One model call. By the monitor's scope, a conversation is one trace, or a session with a trace for each turn."""

    scope: str
    conversation: int
    turn: int
    answer: str
    gold: bool
    arrived_s: float

    @property
    def trace_id(self):
        return f"{self.conversation * 1_000 + (self.turn if self.scope == 'session' else 0):032x}"

    @property
    def span_id(self):
        return f"{self.conversation * 1_000 + self.turn:016x}"

    @property
    def session_id(self):
        return f"chat-{self.conversation}"

    @property
    def target(self):
        return getattr(self, f"{self.scope}_id")

    @property
    def sample_hash(self):
        digest = hashlib.md5((self.session_id if self.scope == "session" else self.trace_id).encode()).digest()
        return (int.from_bytes(digest[:8], "little") >> 11) / 2**53

    @property
    def output(self):
        special = {"empty": "", "failed": None, "unrecorded": None}
        return special.get(self.answer, f"{self.answer} ({self.turn})")

    def prompt(self, keyword):
        return f"{keyword}|{self.target}|{self.output}"

    def outcome(self, keyword):
        """The status and label of its target while this is the last call, and the prompt that gave that label."""
        if self.answer in ("blocked", "failed"):
            return "error", None, None
        if self.output is None:
            return "skipped", None, None
        return "ok", "yes" if keyword in self.output else "no", self.prompt(keyword)


@dataclass
class Sample:
    """The bounds on each target's rate under one definition."""

    owed: dict = field(default_factory=lambda: defaultdict(float))
    allowed: dict = field(default_factory=lambda: defaultdict(float))
    decided: dict = field(default_factory=dict)  # what rules and adaptive sampling owe, once they have had a look

    def take(self, target, rate, *, surely=True):
        self.allowed[target] = max(self.allowed[target], rate)
        self.owed[target] = max(self.owed[target], rate if surely else 0)


class Model:
    def __init__(self, scope, rate, cap_usd, features):
        """`features` may have "follow-up", "error rule", "feedback rule" and "adaptive"."""
        self.scope, self.rate, self.cap_usd, self.features = scope, rate, cap_usd, features
        self.now_s = 20_000 * DAY_S + 1_800.0
        self.adopted = [Definition()]  # oldest first
        self.samples = defaultdict(Sample)
        self.exists, self.paused, self.judge_works = True, False, True
        self.calls = {}  # by target, oldest first
        self.conversations = {}  # the number of turns in each
        self.rootless = set()  # conversations
        self.unseen = []  # calls that the scheduler has yet to look at
        self.backlog = set()  # targets that the scheduler may have work on
        self.undecided = set()  # those of them that rules and adaptive sampling must look at
        self.thumbs_down = set()
        self.resumed_s = {}  # by target: when feedback came, or a definition that had sampled it came back
        self.labels = {}  # people's, by target
        self.paid = []  # a Payment for each reply of the judge

    @property
    def definition(self):
        return self.adopted[-1]

    @property
    def sample(self):
        return self.samples[self.definition]

    def matches(self, target):
        return not self.definition.gold_only or any(call.gold for call in self.calls[target])

    def meets_a_rule(self, target):
        has_failed = any(call.answer == "failed" for call in self.calls[target])
        return ("error rule" in self.features and has_failed) or target in self.thumbs_down

    def least_rate(self, target):
        rate = self.sample.owed[target]
        base = rate * ADAPTIVE_FLOOR if "adaptive" in self.features and rate < 1 else rate
        return base and max(base, self.sample.decided.get(target, 0))

    def highest_rate(self, target):
        rate = self.sample.allowed[target]
        return 1 if rate and (self.meets_a_rule(target) or self._may_have_learned) else rate

    def owed(self):
        """The targets that must be in the sample."""
        return self._under(self.least_rate)

    def allowed(self):
        """The targets that may be."""
        return self._under(self.highest_rate)

    def awaiting_a_rule(self):
        """The targets that will be owed once the scheduler has had a look."""
        targets = (target for target in self.undecided if self.sample.owed[target] and self.matches(target))
        return set(filter(self.meets_a_rule, targets)) if self.cap_usd == AMPLE_USD else set()

    def outcome(self, target):
        return self.calls[target][-1].outcome(self.definition.keyword)

    def due_s(self, target):
        """The latest time at which it can be ready to be judged."""
        waits_for_root = self.calls[target][-1].conversation in self.rootless
        queued_s = max(self.resumed_s.get(target, 0), *(call.arrived_s for call in self.calls[target]))
        return queued_s + (MAX_WAIT_S if waits_for_root else QUIET_S)

    def keywords_by_rank(self):
        """The versions whose results count: the current one, then the others as last adopted. No trial is here."""
        return list(dict.fromkeys(each.keyword for each in reversed(self.adopted)))

    def spent_usd(self, *, budgeted=False):
        today = (each for each in self.paid if each.day == self.now_s // DAY_S)
        return sum(each.usd for each in today if each.budgeted or not budgeted)

    @property
    def can_judge(self):
        return self.judge_works and self.spent_usd(budgeted=True) + CALL_USD <= self.cap_usd

    @property
    def is_idle(self):
        return self.exists and not self.backlog

    def receive(self, conversation, answer, gold):
        self.conversations[conversation] = turn = self.conversations.get(conversation, 0) + 1
        call = Call(self.scope, conversation, turn, answer, gold, self.now_s)
        self.calls.setdefault(call.target, []).append(call)
        self.backlog.add(call.target)
        if self.exists:
            self.unseen.append(call)
            self.undecided.add(call.target)
            self.sample.take(call.target, self.rate, surely=False)
        return call

    def complain(self, target):
        self.thumbs_down.add(target)
        self.backlog.add(target)
        self.resumed_s[target] = self.now_s
        if self.exists:
            self.undecided.add(target)

    def look(self, rate):
        """The scheduler has fixed the rate of the new calls."""
        for call in self.unseen:
            self.sample.take(call.target, rate)
        self.unseen = []

    def work(self, for_s):
        """The scheduler has had this long, in which nothing came."""
        waits_for_root = any(self.calls[target][-1].conversation in self.rootless for target in self.backlog)
        if self.exists and not self.paused and self.can_judge and for_s > (MAX_WAIT_S if waits_for_root else QUIET_S):
            for target in filter(self.matches, self.undecided):
                self._decide(target, self.sample.owed[target], is_paced=self.cap_usd == TIGHT_USD)
            self.backlog, self.undecided = set(), set()

    def adopt(self, definition, rate, *, waiting):
        """`waiting` is the live work that was left. It goes to the new definition, and the rest of the backlog may."""
        old, new = self.sample, self.samples[definition]
        for target in self.backlog if self.exists else ():
            old.decided.pop(target, None)
            owed = min(old.owed.pop(target, 0), rate)
            new.owed[target] = owed if target in waiting or new is old else 0
            new.take(target, max(old.allowed[target], rate), surely=False)
        if new is not old or not self.exists:  # what it sampled when it last ran may have gone on since
            self.backlog |= set(new.allowed)
            self.resumed_s |= dict.fromkeys(set(new.allowed) - (waiting if self.exists else set()), self.now_s)
        self.adopted.append(definition)
        self.undecided = self.undecided if self.exists else set()
        self.exists, self.rate = True, rate

    def thin(self, rate):
        for target in self.backlog:
            self.sample.owed[target] = min(self.sample.owed[target], rate)
            self.sample.decided.pop(target, None)

    def backfill(self, rate, *, finished):
        for target in self.calls:
            self.sample.take(target, rate, surely=finished)
            if finished and self.matches(target):
                self._decide(target, rate, is_paced=False)

    def delete(self):
        self.exists, self.unseen = False, []

    @property
    def _may_have_learned(self):
        return "adaptive" in self.features and len(self.calls) >= LEARNS_FROM

    def _decide(self, target, rate, *, is_paced):
        if self.meets_a_rule(target) and not is_paced:
            rate = 1
        elif self._may_have_learned or is_paced:
            rate = 0
        self.sample.decided[target] = max(self.sample.decided.get(target, 0), rate)

    def _under(self, rate_of):
        sampled = (target for target, calls in self.calls.items() if calls[0].sample_hash < rate_of(target))
        return set(filter(self.matches, sampled))


@dataclass(frozen=True)
class Payment:
    prompt: str | None  # None for a request that only tests the judge
    usd: float
    day: int
    budgeted: bool
