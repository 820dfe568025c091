"""Examples from the labels that people have stored."""

import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from spanjudge.analysis.votes import TRUE_OR_FALSE, label_weight, labels_by_score, votes_under
from spanjudge.errors import UsageError, suggestion
from spanjudge.execution.definition import EvaluatorInfo
from spanjudge.experiments.benchmark.measure import NO_CATEGORY, Labelled, plain_label
from spanjudge.scheduler.records import ALL_FIELDS
from spanjudge.scheduler.targets import Target, TargetGroup, load
from spanjudge.storage.annotations import IDS, Scope
from spanjudge.storage.filters import Filter
from spanjudge.storage.history import read_history
from spanjudge.storage.reader import Reader, Row
from spanjudge.storage.samples import Samples
from spanjudge.storage.sampling import weight

UNITS_AT_ONCE = 500

SAYS_SOMETHING = "(trim(label) <> '' OR score IS NOT NULL)"


def with_targets(
    reader: Reader, name: str, scope: Scope, results: Sequence[Row], fields: Collection[str] | None
) -> Iterator[tuple[Row, TargetGroup, Target]]:
    """Each result whose target is still stored. The records do not show the results under `name`."""
    unit: Any = "session" if scope == "session" else "trace"
    wanted = {target_of(row, scope): row for row in results}
    keys = list(dict.fromkeys(filter(None, (row[f"{unit}_id"] for row in results))))
    fields = ALL_FIELDS if fields is None else {*ALL_FIELDS, "annotations"}.intersection(fields)
    for start in range(0, len(keys), UNITS_AT_ONCE):
        some = keys[start : start + UNITS_AT_ONCE]
        for group in load(reader, some, unit=unit, scope=scope, where=Filter(), fields=fields, own_name=name):
            for target in group.targets:
                if row := wanted.get(tuple(getattr(target, id) for id in IDS[scope])):
                    yield row, group, target


def target_of(row: Row, scope: Scope) -> tuple[Any, ...]:
    return tuple(row[id] for id in IDS[scope])


def peoples_verdicts(reader: Reader, name: str, scope: Scope, choices: Mapping[str, float | None]) -> list[Row]:
    """Each target's verdict that `stands` in the agreement figures, or else the newest of those picked by hand."""
    ids = ", ".join(IDS[scope])
    return reader.rows(
        f"""SELECT {ids}, label, score, explanation, stands, chance FROM ({votes_under(name, scope, choices)})
            WHERE {SAYS_SOMETHING}
            QUALIFY row_number() OVER (PARTITION BY {ids} ORDER BY stands DESC, seq DESC) = 1 ORDER BY {ids}"""
    )


def peoples_labels(reader: Reader, name: str, info: EvaluatorInfo, *, limit: int | None) -> list[Labelled]:
    """`peoples_verdicts` as examples, weighted as in the agreement figures.

    They are at the scope of the monitor that gives this name, or else the commonest. `limit` takes a fixed sample.
    """
    by_count = f"""SELECT scope FROM chosen_results
                   WHERE name = ? AND annotator = 'human' AND status = 'ok' AND {SAYS_SOMETHING}
                   GROUP BY scope ORDER BY count(*) DESC, scope"""
    adoption = read_history(reader.folder.path).newest().get(name)
    scopes = [row["scope"] for row in reader.rows(by_count, [name])]
    if not scopes:
        known = reader.table("SELECT DISTINCT name FROM annotation_rows WHERE annotator = 'human'")["name"].to_pylist()
        raise UsageError(f"people have stored no labels named {name!r:.80}{suggestion(name, set(known) - {name})}")
    scope = adoption.scope if adoption and adoption.scope in scopes else scopes[0]
    rows = peoples_verdicts(reader, name, scope, info.choices)
    if limit is not None and limit < len(rows):
        rows = random.Random(0).sample(rows, limit)
    weights = _weights(reader, name, scope, [row for row in rows if row["stands"]])
    examples = [
        Labelled(
            place=f"{scope} {'/'.join(str(row[id]) for id in IDS[scope])}",
            record=target.record,
            label=plain_label(row["label"]) or label_of(row["score"], info.choices),
            category=NO_CATEGORY,
            note=row["explanation"],
            unit=target.session_id or target.trace_id,
            trace_ids=list(group.trace_ids),
            seq=target.seq,
            weight=weights.get(target_of(row, scope), 1.0),
        )
        for row, group, target in with_targets(reader, name, scope, rows, info.fields)
    ]
    if not examples:
        raise UsageError(f"the spans that people labelled as {name!r} are no longer stored")
    return examples


def _weights(reader: Reader, name: str, scope: Scope, rows: Sequence[Row]) -> dict[tuple[Any, ...], float]:
    """Each target's, from the newest sample that has it, scaled so that the lightest is 1.

    People label what was judged, and rules and adaptive sampling judge far more than a fair share of the hard cases.
    """
    samples, ids = Samples([reader.folder]), ", ".join(IDS[scope])
    own = [each for each in reversed(samples.history.adoptions) if (each.name, each.scope) == (name, scope)]
    found: dict[tuple[Any, ...], float] = {}
    for adoption in {each.coverage_id: each for each in own}.values():
        if len(found) < len(rows) and samples.exist:
            sql = f"""SELECT {ids}, {label_weight(weight("rate0"), "chance")} AS weight
                      FROM ({samples.targets([adoption])}) JOIN labelled USING ({ids}) WHERE sample_hash < rate0"""
            given = {"labelled": pa.Table.from_pylist(rows).select([*IDS[scope], "chance"])}
            found = {target_of(row, scope): row["weight"] for row in reader.rows(sql, given=given)} | found
    lightest = min(found.values(), default=1.0)
    return {target: each / lightest for target, each in found.items()}


def label_of(score: float, choices: Mapping[str, float | None]) -> str:
    return plain_label(labels_by_score(choices or TRUE_OR_FALSE).get(score, score))
