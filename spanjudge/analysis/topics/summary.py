"""Each topic's size, group, trend and scores, from the annotations as they are now."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa

from spanjudge.analysis.outside import LABEL_SCORE
from spanjudge.analysis.statistics import Estimate, Sums, weighted_mean
from spanjudge.errors import UsageError, suggestion
from spanjudge.storage.filters import Filter
from spanjudge.storage.filters.filter import quoted
from spanjudge.storage.reader import Reader
from spanjudge.storage.sampling import Window, sample_hash
from spanjudge.storage.topics import TopicStore
from spanjudge.storage.views.results import is_named

EXAMPLES = 3
MOST_PERIODS = 30
_PERIODS_S = (60, 600, 3_600, 6 * 3_600, 86_400, 7 * 86_400, 28 * 86_400)


@dataclass(frozen=True)
class Fitted:
    """What one fit did."""

    traces: int  # that were labelled
    sampled: int
    topics: int
    kept_names: int
    embedder: str
    cost_usd: float | None
    stopped: str | None  # why some traces were not labelled
    notes: list[str]


@dataclass(frozen=True)
class TopicRow:
    topic: str
    group: str | None  # its largest topic. None for `new`, and for a label that the last fit did not give.
    traces: int
    share: float  # of the traces that have a topic
    trend: list[int]  # its traces in each period
    scores: dict[str, Estimate]  # the mean of each evaluator and kind of feedback
    examples: list[str]  # trace ids
    where: str  # a filter for its traces


@dataclass(frozen=True)
class Topics:
    name: str
    of: str
    embedder: str
    traces: int
    periods: list[datetime]  # the start of each
    topics: list[TopicRow]  # by group, the largest first, and then those without one


def summarise(reader: Reader, name: str, where: Filter, window: Window) -> Topics:
    store = TopicStore(reader.folder.path)
    if (fit := store.fit(name)) is None:
        hint = suggestion(name, store.names()) or "; `spanjudge topics` finds them"
        raise UsageError(f"there are no topics named {name!r:.80}{hint}")
    labelled = reader.table(
        f"""SELECT trace_id, label AS topic, start_s FROM chosen_results
            JOIN (SELECT trace_id, min(start_ns) // 1000000000 AS start_s FROM span_rows GROUP BY 1) USING (trace_id)
            WHERE name = ? AND scope = 'trace' AND label IS NOT NULL AND trace_id IN ({selected(where, window)})""",
        [name],
    )
    periods, places = _periods(labelled["start_s"].to_numpy())
    labelled = labelled.append_column("period", pa.array(places))
    rows = reader.rows(
        f"""SELECT topic, count(*) AS traces, histogram(period) AS periods,
                   arg_min(trace_id, {sample_hash("trace_id")}, {EXAMPLES}) AS examples
            FROM labelled GROUP BY topic ORDER BY traces DESC, topic""",
        given={"labelled": labelled},
    )
    numbers = {topic.label: topic.group for topic in store.topics(name) if topic.group is not None}
    groups: dict[int | None, str] = {}
    sizes: dict[str | None, int] = defaultdict(int)
    for row in (row for row in rows if row["topic"] in numbers):
        sizes[groups.setdefault(numbers[row["topic"]], row["topic"])] += row["traces"]
    scores = _scores(reader, labelled, store.names())
    topics = [
        TopicRow(
            topic=row["topic"],
            group=groups.get(numbers.get(row["topic"])),
            traces=row["traces"],
            share=row["traces"] / labelled.num_rows,
            trend=[dict(row["periods"]).get(period, 0) for period in range(len(periods))],
            scores=scores[row["topic"]],
            examples=row["examples"],
            where=f"annotations[{quoted(name)}].label = {quoted(row['topic'])}",
        )
        for row in rows
    ]
    topics.sort(key=lambda row: (-sizes[row.group], row.group or ""))
    return Topics(name, fit.of, fit.embedder, labelled.num_rows, periods, topics)


def selected(where: Filter, window: Window) -> str:
    """SQL for the ids of the traces that have a span in the window which matches."""
    where = where.without_own_projects()
    return f"SELECT trace_id FROM {where.source} WHERE {where.sql} AND {window.sql}"


def _periods(starts_s: np.ndarray) -> tuple[list[datetime], np.ndarray]:
    """Their starts, and each trace's. A trace from long before the others, as by a wrong clock, is in the first."""
    if not len(starts_s):
        return [], starts_s
    first, last = int(np.quantile(starts_s, 0.001, method="higher")), int(starts_s.max())
    length_s = next((each for each in _PERIODS_S if last // each - first // each < MOST_PERIODS), _PERIODS_S[-1])
    numbers = range(first // length_s, last // length_s + 1)[-MOST_PERIODS:]
    return [datetime.fromtimestamp(n * length_s, UTC) for n in numbers], (starts_s // length_s - numbers[0]).clip(0)


def _scores(reader: Reader, labelled: pa.Table, topic_names: list[str]) -> dict[str, dict[str, Estimate]]:
    """A monitor's results count by their weights, so those outside its fair sample do not count.

    Feedback with only a good or bad label counts as 1 or 0, as in a report.
    """
    found = reader.table(
        f"""WITH scored AS MATERIALIZED (
                SELECT trace_id, name, monitor, weight, score, {LABEL_SCORE} AS worth FROM weighted_results
                WHERE current AND NOT {is_named(topic_names)}
                    AND (score IS NOT NULL OR monitor IS NULL AND worth IS NOT NULL)),
            names AS (
                SELECT name, count(monitor) = 0 AS is_outside,
                       count(*) FILTER (score NOT BETWEEN 0 AND 1) = 0 AS within_0_1 FROM scored GROUP BY name)
            SELECT topic, name, list(coalesce(score, worth)) AS scores, list(coalesce(weight, 1)) AS weights,
                   list(hash(trace_id)) AS ids
            FROM scored JOIN names USING (name) JOIN labelled USING (trace_id)
            WHERE (weight IS NOT NULL OR is_outside) AND (score IS NOT NULL OR within_0_1)
            GROUP BY topic, name ORDER BY name""",
        given={"labelled": labelled},
    )
    means: dict[str, dict[str, Estimate]] = defaultdict(dict)
    for topic, name, scores, weights, ids in zip(*found.columns, strict=True):
        if mean := weighted_mean(Sums.of(scores.values, weights.values, clusters=ids.values)):
            means[topic.as_py()][name.as_py()] = mean
    return means
