"""What a backfill would evaluate and cost. It binds targets as the run would, and calls no judge."""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import msgspec
import numpy as np
import pyarrow as pa

from spanjudge.evaluators.judge.client import Judge
from spanjudge.execution.assess import Preview
from spanjudge.scheduler.monitor_evaluator import Key, MonitorEvaluator
from spanjudge.scheduler.pipeline import Engine, Pipeline, running
from spanjudge.scheduler.sampling.decisions import with_only
from spanjudge.scheduler.sampling.history import HistorySampler
from spanjudge.scheduler.selection import sampled_units
from spanjudge.scheduler.targets import TargetGroup
from spanjudge.storage.reader import Row
from spanjudge.storage.sampling import Covered, Window
from spanjudge.store import Store

FIRST_UNITS = 5_000  # so many are looked at in any case; then twice as many each time, until the figures are precise
UNITS_AT_ONCE = 1_000
# Standard errors that are small enough, as shares of the targets, of those to evaluate, and of the prompts' tokens.
TOLERANCES = np.array([0.015, 0.015, 0.05])
PAST_CALLS, PAST_PROMPTS = 2_000, 200  # how many of the newest tell a reply's length, and a prompt's

ReplyLength = Literal["measured", "guessed"] | None


@dataclass(frozen=True)
class Forecast:
    """Exact counts for a small history. For a large one they are scaled up from a random part, to within 5%."""

    name: str
    version: str
    targets: int
    to_evaluate: int  # the others have a result already, or lack an input
    prompt_tokens: int
    completion_tokens: int
    cost_usd: float | None  # None for a judge with no known price, and for a user's code, which may call anything
    reply_length: ReplyLength  # a guess can be far too low, as for a model that reasons; None if no call is expected


async def forecast(
    store: Store,
    evaluators: Sequence[MonitorEvaluator],
    *,
    window: Window,
    sample: float | None,
    max_units: float = math.inf,
) -> list[Forecast]:
    """For a quick answer, `max_units` ends the survey early, at some cost in precision."""
    async with running(store) as engine:
        return [await _forecast(engine, evaluator, window, sample, max_units) for evaluator in evaluators]


async def _forecast(
    engine: Engine, evaluator: MonitorEvaluator, window: Window, sample: float | None, max_units: float
) -> Forecast:
    store, rate = engine.store, evaluator.spec.sample if sample is None else sample
    through = store.folder.inbox.progress().written_seq
    pipeline, only = Pipeline(engine, evaluator), None
    if evaluator.spec.is_selective and 0 < rate < 1:
        covers = Covered(0, through, rate, live=False, window=window)
        expected = await asyncio.to_thread(lambda: HistorySampler(pipeline, covers).expected())
        found, only = pa.table({"key": expected.keys}), expected.targets
    else:
        found = await asyncio.to_thread(
            sampled_units, store.reader, evaluator, through=through, window=window, rate=rate, by_hash=False
        )
    survey = _Survey(pipeline, found.num_rows, only)
    # Not by hash, since the lowest hashes are the ones that earlier samples have judged.
    order = np.random.default_rng(0).permutation(found.num_rows)
    while survey.units < min(found.num_rows, max_units) and not survey.is_precise():
        places = np.sort(order[survey.units : max(FIRST_UNITS, 2 * survey.units)])  # in order, to read each file once
        await survey.take_in(found["key"].take(places).to_pylist())
    targets, to_evaluate, _ = (round(total) for total in survey.sums * survey.scale)
    return Forecast(evaluator.name, evaluator.version, targets, to_evaluate, *await _spend(survey))


@dataclass
class _Survey:
    """Adds up what a run would do with some of the units."""

    pipeline: Pipeline
    population: int
    only: set[Key] | None  # the targets that are sampled, where those of a unit are not sampled together
    units: int = 0
    # Over the units, of each one's targets, targets to evaluate, and guessed prompt tokens.
    sums: np.ndarray = field(default_factory=lambda: np.zeros(3))
    squares: np.ndarray = field(default_factory=lambda: np.zeros(3))
    requests: Counter[tuple[int, int]] = field(default_factory=Counter)  # not in the cache, by hash and tokens
    reply_tokens: int = 0  # the guess where no earlier call tells better

    def __post_init__(self) -> None:
        engine, evaluator = self.pipeline.engine, self.pipeline.evaluator
        self.judge: Judge | None = engine.judges.get(evaluator.judge or "")
        self._schema = evaluator.definition.build(engine.judges).reply_schema if self.judge else None

    @property
    def scale(self) -> float:
        return self.population / self.units if self.units else 0

    async def take_in(self, keys: Sequence[Key]) -> None:
        async for unit, previews in _previewed(self.pipeline, keys, self.only, again=False):
            todo = [each for each in previews if each is not None and each.outcome is None]
            tokens = sum(self._ask(self.judge, each) for each in todo) if self.judge else 0
            figures = np.array([len(unit.targets), len(todo), tokens], float)
            self.sums += figures
            self.squares += figures**2
        self.units += len(keys)

    def is_precise(self) -> bool:
        """What has not been seen at all may be rare, so only the whole history can show that there is none."""
        if not self.units:
            return False
        means = self.sums / self.units
        errors = np.sqrt(np.maximum(self.squares / self.units - means**2, 0) * (1 / self.units - 1 / self.population))
        precise = ((means > 0) & (errors <= TOLERANCES * means))[: 3 if self.judge else 2]
        # A request that was seen twice suggests others whose twins were missed, and twins are paid for once.
        times = Counter(self.requests.values())
        return bool(precise.all()) and times[2] * self.scale <= 0.1 * times[1]

    def _ask(self, judge: Judge, preview: Preview) -> int:
        """Note the request, and return its guessed prompt tokens, or 0 if its reply is in the cache."""
        key = judge.request_digest([preview.prompt or preview.inputs, self._schema])
        if self.pipeline.engine.replies.get(key) is not None:
            return 0
        prompt_tokens, self.reply_tokens = _guess(judge, preview)
        self.requests[hash(key), prompt_tokens] += 1
        return prompt_tokens


async def _previewed(
    pipeline: Pipeline, keys: Sequence[Key], only: set[Key] | None = None, *, again: bool
) -> AsyncIterator[tuple[TargetGroup, list[Preview | None]]]:
    """Each unit with what a run would evaluate for each of its targets. `again` is as if none had a result."""
    for start in range(0, len(keys), UNITS_AT_ONCE):
        async for _, loaded in pipeline.parts(keys[start : start + UNITS_AT_ONCE]):
            units = with_only(pipeline.evaluator, loaded, only)
            fresh = (target.case(unit, None) for unit in units for target in unit.targets)
            cases = list(fresh) if again else pipeline.cases(units)
            previews = iter(await pipeline.pool.show(cases))
            for unit in units:
                yield unit, [next(previews) for _ in unit.targets]


def _guess(judge: Judge, preview: Preview) -> tuple[int, int]:
    """A call's prompt and completion tokens, from its size alone. With no prompt, the inputs are embedded."""
    if preview.prompt:
        return judge.estimate(preview.prompt)[:2]
    return judge.estimate([{"content": msgspec.json.encode(preview.inputs).decode()}])[0], 0


async def _spend(survey: _Survey) -> tuple[int, int, float | None, ReplyLength]:
    """The prompt tokens, completion tokens and cost of the surveyed requests, corrected by what earlier calls took."""
    pipeline, judge = survey.pipeline, survey.judge
    if judge is None:
        return 0, 0, None if pipeline.evaluator.definition.spec.python else 0, None
    weighted = [(survey.scale if times == 1 else 1, tokens) for (_, tokens), times in survey.requests.items()]
    if not (calls := sum(weight for weight, _ in weighted)):
        return 0, 0, 0 if judge.priced else None, None
    past = await asyncio.to_thread(_past_calls, pipeline, judge)
    prompt = sum(weight * tokens for weight, tokens in weighted) * await _prompt_factor(pipeline, judge, past)
    reply = float(np.mean([call["completion_tokens"] for call in past])) if past else survey.reply_tokens
    call_usd = judge.cost_usd(round(prompt / calls), round(reply))
    cost_usd = None if call_usd is None else call_usd * calls
    return round(prompt), round(reply * calls), cost_usd, "measured" if past else "guessed"


def _past_calls(pipeline: Pipeline, judge: Judge) -> list[Row]:
    """This model's newest paid calls: for this version if there are any, else for this evaluator, else for any."""
    evaluator = pipeline.evaluator
    return pipeline.engine.store.reader.rows(
        f"""SELECT {evaluator.key_column} AS key, target_seq, position, scope,
                   (name = $name)::INTEGER + (name = $name AND version = $version)::INTEGER AS likeness,
                   TRY_CAST(metadata->>'prompt_tokens' AS BIGINT) AS prompt_tokens,
                   coalesce(TRY_CAST(metadata->>'completion_tokens' AS BIGINT), 0) AS completion_tokens
            FROM annotation_rows WHERE monitor IS NOT NULL AND (metadata->>'model') = $model AND prompt_tokens > 0
            QUALIFY likeness = max(likeness) OVER () ORDER BY seq DESC LIMIT {PAST_CALLS}""",
        {"name": evaluator.name, "version": evaluator.version, "model": judge.model},
    )


async def _prompt_factor(pipeline: Pipeline, judge: Judge, past: Sequence[Row]) -> float:
    """How many tokens the provider counted for each one guessed, where this version's prompts can be made again."""
    own = [call for call in past if call["likeness"] == 2 and call["scope"] == pipeline.evaluator.spec.scope]
    calls = {(call["target_seq"], call["position"]): call for call in reversed(own[:PAST_PROMPTS])}
    counted = guessed = 0
    async for unit, previews in _previewed(pipeline, list({call["key"] for call in calls.values()}), again=True):
        for target, preview in zip(unit.targets, previews, strict=True):
            if (call := calls.get((target.seq, target.position))) and preview and preview.outcome is None:
                counted, guessed = counted + call["prompt_tokens"], guessed + _guess(judge, preview)[0]
    return counted / guessed if guessed else 1
