"""The targets on which two versions of an evaluator differ, from the results that are stored."""

from dataclasses import dataclass

from spanjudge.evaluators.pass_mark import PassMark
from spanjudge.storage.annotations import IDS, SHORT_KEYS
from spanjudge.storage.history import Adoption
from spanjudge.storage.reader import Reader, Row
from spanjudge.storage.views import of_version
from spanjudge.storage.within import Among


@dataclass(frozen=True)
class Said:
    label: str | None
    score: float | None
    explanation: str | None


@dataclass(frozen=True)
class FlippedTarget:
    ids: dict[str, str | int | None]
    before: Said
    after: Said


@dataclass(frozen=True)
class Flips:
    compared: int  # targets that both versions have scored
    flipped: int
    targets: list[FlippedTarget]  # one page of those, the newest first


def flips(reader: Reader, before: Adoption, after: Adoption, *, offset: int, limit: int) -> Flips:
    """A flip is what `diff` takes for one: a changed label or, where they share no labels, a crossed pass mark."""
    if before.scope != after.scope:
        return Flips(0, 0, [])
    key = SHORT_KEYS[after.scope]
    old, new = (
        f"""SELECT {key}, seq AS seq{n}, label AS label{n}, score AS score{n},
                   score >= {PassMark(**each.pass_mark).at} AS high{n}
            FROM ({of_version(*each.key, key=key)}) WHERE status = 'ok'"""
        for n, each in enumerate((before, after))
    )
    (found,) = reader.rows(
        f"""WITH pairs AS MATERIALIZED (FROM ({old}) JOIN ({new}) USING ({key})),
            shared AS (SELECT EXISTS (SELECT label0 FROM pairs WHERE label0 IS NOT NULL
                                      INTERSECT SELECT label1 FROM pairs) AS share_labels)
            SELECT count(*) AS compared, count(*) FILTER (differ) AS flipped,
                   (list([seq0, seq1] ORDER BY seq1 DESC) FILTER (differ))[{offset + 1:d}:{offset + limit:d}] AS page
            FROM (SELECT *, if(score0 + score1 IS NULL OR share_labels AND label0 || label1 IS NOT NULL,
                               label0 IS DISTINCT FROM label1, high0 <> high1) AS differ FROM pairs, shared)"""
    )
    page, ids = found["page"] or [], IDS[after.scope]
    sql = f"SELECT seq, {', '.join(ids)}, label, score, explanation FROM annotation_rows"
    within = {"annotations": Among([seq for pair in page for seq in pair])}
    rows = {row["seq"]: row for row in reader.rows(sql, within=within)} if page else {}
    targets = [FlippedTarget({id: rows[b][id] for id in ids}, _said(rows[a]), _said(rows[b])) for a, b in page]
    return Flips(found["compared"], found["flipped"], targets)


def _said(row: Row) -> Said:
    return Said(row["label"], row["score"], row["explanation"])
