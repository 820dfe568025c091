"""Which targets a reviewer labels next, and how each reviewer compares with the evaluator and with the others."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from spanjudge.analysis.agreement import label_confusion, wording
from spanjudge.analysis.statistics import Estimate
from spanjudge.analysis.tallies import Review
from spanjudge.analysis.target_status import cascades_before, target_status
from spanjudge.analysis.votes import NAME, REVIEWER, label_weight, peoples_rows, votes
from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.state import State
from spanjudge.storage.annotations import IDS
from spanjudge.storage.browse.annotations import concerning, labels
from spanjudge.storage.lookup import members
from spanjudge.storage.reader import Reader, Row
from spanjudge.storage.sampling import weight

# Targets that the reviewer has yet to see, those that they passed over, or those that others have labelled.
Pile = Literal["new", "skipped", "second"]


@dataclass(frozen=True)
class Vote:
    reviewer: str  # one spelling for each person
    identifier: str  # as this label has it
    said: str  # in the evaluator's words, where they can be
    label: str | None
    score: float | None
    note: str | None
    at: datetime
    at_random: bool


@dataclass(frozen=True)
class LabelledTarget:
    ids: dict[str, str | int | None]
    votes: list[Vote]  # in the order in which they were given
    people: str  # the verdict that stands
    judge: str | None  # None if the current version has not scored it
    explanation: str | None
    counts: bool  # in the figures: it is in the monitor's sample, and was labelled at random

    @property
    def is_disputed(self) -> bool:
        return len({vote.said for vote in self.votes}) > 1 and len({vote.reviewer for vote in self.votes}) > 1


@dataclass(frozen=True)
class Reviewer:
    name: str
    labels: int
    picked: int  # by hand, which are in none of the figures
    accuracy: Estimate | None  # these two: against the evaluator
    kappa: float | None
    pairs: int  # of one of their labels and another reviewer's, on one target
    pairs_alike: int


@dataclass(frozen=True)
class Labelling:
    targets: list[LabelledTarget]  # the one that was labelled last comes first
    reviewers: list[Reviewer]


def known_spelling(reader: Reader, reviewer: str) -> str:
    """The name as this person first gave it, so that a new label replaces their old one everywhere."""
    sql = f"""SELECT arg_min({NAME}, seq) AS name FROM annotation_rows
              WHERE annotator = 'human' AND {REVIEWER} = lower(trim(?))"""
    return str(reader.rows(sql, [reviewer])[0]["name"] or reviewer.strip())


def next_to_label(
    reader: Reader,
    state: State,
    evaluator: MonitorEvaluator,
    reviewer: str,
    *,
    pile: Pile = "new",
    after: str = "",
    limit: int = 20,
) -> list[Row]:
    """The ids and `place` of scored targets that this reviewer has not labelled at random, from the place `after`.

    The order owes nothing to the verdicts, so however many they label from the top, those are a random sample. A target
    was skipped if it had its result when they labelled one further on. Where targets have probabilities of their own,
    a label should keep `sampled_at` in its metadata.
    """
    ids, is_own = ", ".join(IDS[evaluator.spec.scope]), "reviewer = lower(trim($reviewer))"
    place = f"md5(concat_ws('/', 'review', lower(trim($reviewer)), {ids}))"
    cascades = cascades_before(state, [evaluator])
    is_uneven = state.probabilities.any(evaluator) or any(each.steps for each in cascades)
    unlabelled = f"""SELECT {ids}, {place} AS place, created_at0, {"rate0" if is_uneven else "NULL"} AS sampled_at
                     FROM ({target_status(state, [evaluator], cascades=cascades)})
                     ANTI JOIN (FROM at_random WHERE {is_own}) USING ({ids}) WHERE stage0 = 'scored'"""
    sources = {
        "new": "FROM unlabelled ANTI JOIN passed USING (place)",
        "skipped": "FROM unlabelled SEMI JOIN passed USING (place)",
        "second": f"FROM unlabelled SEMI JOIN at_random USING ({ids})",
    }
    return reader.rows(
        f"""WITH at_random AS (FROM ({votes(evaluator)}) WHERE at_random), unlabelled AS MATERIALIZED ({unlabelled}),
            in_turn AS (SELECT {place} AS labelled, max(received_at) OVER (ORDER BY labelled DESC) AS passed_at
                        FROM ({peoples_rows(evaluator.name, evaluator.spec.scope)})
                        WHERE {is_own} AND (metadata->>'in_turn') = 'true'),
            passed AS (SELECT place FROM (FROM unlabelled WHERE place < (SELECT max(labelled) FROM in_turn))
                       ASOF JOIN in_turn ON place < labelled WHERE created_at0 < passed_at)
            SELECT {ids}, place, sampled_at {sources[pile]} WHERE place > $after ORDER BY place LIMIT $limit""",
        {"reviewer": reviewer, "after": after, "limit": limit},
    )


def labelling(reader: Reader, state: State, evaluator: MonitorEvaluator) -> Labelling:
    """Every verdict of people under the evaluator's name, beside its own. It reads only the spans that those are of."""
    ids, given = IDS[evaluator.spec.scope], reader.table(votes(evaluator))
    unit = "session" if evaluator.spec.scope == "session" else "trace"
    if not given.num_rows:
        return Labelling([], [])
    rows = reader.rows(
        f"""SELECT given.*, status0, label0, score0, explanation0, coalesce(stage0 = 'scored', false) AS is_sampled,
                   {label_weight(weight("nullif(rate0, 0)"), "chance")} AS weight
            FROM given LEFT JOIN ({target_status(state, [evaluator])}) USING ({", ".join(ids)}) ORDER BY first_seq""",
        within=concerning(reader, members(reader, unit, given[f"{unit}_id"].drop_null().unique().to_pylist())),
        given={"given": given},
    )
    scores = {**evaluator.info.choices, **labels(reader, evaluator.name, evaluator.version)}
    words = wording([_review(row) for row in rows if row["status0"] == "ok"], scores, evaluator.info.pass_mark)
    names: dict[str, str] = {}
    by_target: dict[tuple[object, ...], list[Row]] = defaultdict(list)
    by_reviewer: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        row["reviewer"] = names.setdefault(row["reviewer"], row["spelled"])
        row["said"], row["judge"] = words((row["label"], row["score"]), (row["label0"], row["score0"]))
        by_reviewer[row["reviewer"]].append(row)
        row["beside"] = by_target[tuple(row[id] for id in ids)]
        row["beside"].append(row)

    def reviewer(name: str, own: Sequence[Row]) -> Reviewer:
        at_random = [row for row in own if row["at_random"]]
        reviews = [_review(row) for row in at_random if row["is_sampled"]]
        confusion = label_confusion(reviews, scores, evaluator.info.pass_mark)
        alike = [
            row["said"] == other["said"]
            for row in at_random
            for other in row["beside"]
            if other is not row and other["at_random"]
        ]
        picked = len(own) - len(at_random)
        return Reviewer(name, len(own), picked, confusion.accuracy, confusion.kappa, len(alike), sum(alike))

    newest_first = sorted(by_target.values(), key=lambda own: -max(row["seq"] for row in own))
    return Labelling([_target(own, ids) for own in newest_first], [reviewer(*each) for each in by_reviewer.items()])


def _review(row: Row) -> Review:
    w = row["weight"] or 1
    return Review((row["label"], row["score"]), (row["label0"], row["score0"]), 1, w, w * w)


def _target(rows: Sequence[Row], ids: Sequence[str]) -> LabelledTarget:
    standing = next((row for row in rows if row["stands"]), rows[-1])
    fields = ("reviewer", "identifier", "said", "label", "score", "explanation", "received_at", "at_random")
    return LabelledTarget(
        ids={id: standing[id] for id in ids},
        votes=[Vote(*(row[field] for field in fields)) for row in rows],
        people=standing["said"],
        judge=standing["judge"] if standing["status0"] == "ok" else None,
        explanation=standing["explanation0"],
        counts=standing["stands"] and standing["is_sampled"],
    )
