"""The bound on a reply's tokens, which every request has so that its cost is known beforehand.

A complete reply is the same under any bound, so the default is no part of a version or of a cached reply's key.
"""

import re
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from spanjudge.evaluators.judge.faults import Cause, Fault

# The older name goes first: a server that does not know it refuses it, while some ignore the newer one in silence.
NAMES = ("max_tokens", "max_completion_tokens")

FEWEST_TOKENS, FIRST_TOKENS, MOST_TOKENS = 128, 1_024, 65_536
UNBOUNDED_TOKENS = 131_072  # reserved where no bound holds: about the longest reply that any model gives
_SLACK_TOKENS = 8  # servers differ on whether the tokens that end a reply count
_LENGTHS_KEPT, _CUTS_KEPT = 32, 10_000


class ReplyBounds:
    """What one judge has shown of its replies' lengths, and of the bounds that it takes."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        own = next((name for name in NAMES if name in settings), None)
        self.stated: int | None = settings[own] if own else None
        self.names: tuple[str, ...] = NAMES[::-1] if own == NAMES[1] else NAMES
        if own and self.stated is None:
            self.names = ()
        self.most = self.stated or MOST_TOKENS + _thinking_budget(settings)
        self.fewest = FEWEST_TOKENS + _thinking_budget(settings)
        self.accepted = 0  # the largest that the server has taken
        self.is_heeded = True
        self.lengths: deque[int] = deque(maxlen=_LENGTHS_KEPT)
        # Where the reply to a prompt was cut, so that a record that waits for budget is not paid to be cut again.
        self.cuts: dict[int, int] = {}


class ReplyBound:
    """One request's bound. Each method that changes it returns whether the request is worth sending again."""

    def __init__(self, judge: ReplyBounds, prompt_hash: int) -> None:
        self._judge, self._prompt_hash = judge, prompt_hash
        self._names, self._most, self._is_model_limit = judge.names, judge.most, False
        self.cut_at = judge.cuts.get(prompt_hash, 0)
        usual = max(judge.fewest - FEWEST_TOKENS + FIRST_TOKENS, 2 * max(judge.lengths.copy(), default=0))
        self.tokens = self._first = judge.most if judge.stated or self.cut_at else min(usual, judge.most)

    @property
    def setting(self) -> dict[str, int]:
        return dict.fromkeys(self._names[:1], self.tokens)

    @property
    def holds(self) -> bool:
        return bool(self._names) and self._judge.is_heeded

    @property
    def max_tokens(self) -> int:
        """The longest that the reply can be."""
        return self.tokens if self.holds else max(UNBOUNDED_TOKENS, self.tokens, *self._judge.lengths.copy())

    @property
    def fewest_useful(self) -> int:
        """Under this, the reply would most likely be paid for and cut."""
        lengths = sorted(self._judge.lengths.copy()) or [0]
        return self._judge.stated or max(self._judge.fewest, lengths[len(lengths) // 2], 2 * self.cut_at)

    def answered(self, completion_tokens: int) -> None:
        judge = self._judge
        judge.names, judge.accepted = self._names, max(judge.accepted, self.tokens)
        if self._is_model_limit:
            judge.most = self._most
        if self._names and completion_tokens > self.tokens + _SLACK_TOKENS:
            judge.is_heeded = False

    def completed(self, completion_tokens: int) -> None:
        self._judge.lengths.append(completion_tokens)
        self._judge.cuts.pop(self._prompt_hash, None)

    def widen(self) -> bool:
        """After a cut, give all the room there is: each smaller step could be paid for in vain."""
        if not self._names or self.tokens >= self._most:
            return False
        if len(self._judge.cuts) >= _CUTS_KEPT:
            self._judge.cuts.clear()
        self._judge.cuts[self._prompt_hash] = self.cut_at = self.tokens
        self.tokens = self._most
        return True

    def narrow_to(self, is_affordable: Callable[[int], bool]) -> bool:
        """Take a useful bound that the rest of a budget pays for.

        No more than replies have needed, if that is known: a request that is refused again loses its place in line.
        """
        lengths = self._judge.lengths.copy()
        enough = max(self.fewest_useful, 2 * max(lengths)) if lengths and not self.cut_at else self.tokens
        smaller = range(self.fewest_useful, min(enough + 1, self.tokens)) if self.holds else range(0)
        affordable = bisect_left(smaller, True, key=lambda tokens: not is_affordable(tokens))
        if affordable:
            self.tokens = smaller[affordable - 1]
        return bool(affordable)

    def rename(self, *, may_drop: bool) -> bool:
        """Go on to the next name, unless this one is known to work."""
        has_worked = self._judge.accepted and self._names == self._judge.names
        if has_worked or len(self._names) < (1 if may_drop else 2):
            return False
        self._names, self.tokens, self._most = self._names[1:], self._first, self._judge.most
        self._is_model_limit = False
        return True

    def adapt(self, fault: Fault, *, is_named: bool) -> bool:
        """After a refusal: halve a bound that may be too large for the model, its context or a quota, or rename it."""
        if not self._names or fault.cause not in (Cause.REJECTED, Cause.TOO_LONG, Cause.QUOTA):
            return False
        is_refused = is_named and fault.cause is Cause.REJECTED
        numbers = re.findall(r"\d{3,}", fault.message.partition(": ")[2])
        may_be_too_large = (
            (is_named and numbers) or str(self.tokens) in numbers or 0 < self._judge.accepted < self.tokens
        )
        if may_be_too_large and self.tokens // 2 >= max(self._judge.fewest, self.cut_at + 1):
            self.tokens = self._most = self.tokens // 2
            self._is_model_limit = is_refused
            return True
        if may_be_too_large and self.cut_at and fault.cause is not Cause.QUOTA:
            self._most = self.cut_at
            raise Fault(
                Cause.TRUNCATED, f"the model has no room for a reply of over {self.cut_at:,} tokens", fault.reply
            )
        return is_refused and self.rename(may_drop=True)

    def advice(self) -> str:
        if self._names and self.tokens == self._judge.stated:
            return f"raise max_tokens from {self.tokens}"
        return "raise max_tokens or the model's context size, or ask for less reasoning"


def _thinking_budget(settings: Mapping[str, Any]) -> int:
    """A budget for thinking, nested in `params`. Providers refuse a bound that is not above it."""
    nested = [value for value in settings.values() if isinstance(value, Mapping)]
    stated = (each.get(name) for each in nested for name in ("budget_tokens", "thinking_budget", "max_tokens"))
    return max([0, *(tokens for tokens in stated if isinstance(tokens, int)), *map(_thinking_budget, nested)])
