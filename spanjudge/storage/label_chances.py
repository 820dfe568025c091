"""The chance that a labelled target had when people labelled it, for labels that do not record theirs.

People label what was judged. A later backfill raises those targets' chances, but labels none of those that it adds.
"""

from collections.abc import Sequence

import pyarrow as pa

from spanjudge.storage.annotations import IS_PICKED
from spanjudge.storage.folder import Folder
from spanjudge.storage.samples import Samples
from spanjudge.storage.views import literal
from spanjudge.storage.views.results import unit_key
from spanjudge.storage.waiting import Ask

_RECORDED = "TRY_CAST(metadata->>'sampled_at' AS DOUBLE)"
SAMPLED_AT = f"CASE WHEN {_RECORDED} BETWEEN 1e-9 AND 1 THEN {_RECORDED} END"
# With a lower share in the sample, labels were drawn from all traffic, and owe nothing to the sample.
MOSTLY_SAMPLED = 0.9

_SCHEMA = pa.schema({"of_name": pa.string(), "of_target": pa.string(), "chance_then": pa.float64()})


_LABELLED = f"""SELECT name, {unit_key("scope")} AS of_target, min(seq) AS seq FROM placed_annotations
                WHERE annotator = 'human' AND NOT {IS_PICKED} GROUP BY ALL HAVING count({SAMPLED_AT}) = 0"""


def label_chances(ask: Ask, folders: Sequence[Folder]) -> pa.Table:
    """It reads spans only where a backfill came after such labels on an uneven sample."""
    found = [_SCHEMA.empty_table()]
    for number in range(len(folders)):
        samples = Samples(folders, number)
        backfills = samples.backfills()
        if not (names := [name for name in samples.history.newest() if backfills and samples.is_uneven(name)]):
            continue
        labelled = f"""FROM ({_LABELLED}) ASOF JOIN (SELECT unnest({backfills}) AS backfill) ON seq <= backfill"""
        for each in ask(f"SELECT DISTINCT name, backfill FROM ({labelled}) WHERE name IN ?", [names]).to_pylist():
            then = (
                f"SELECT {unit_key(literal(part.scope))} AS of_target, now * factor AS chance FROM ({part.rows})"
                for part in Samples(folders, number, with_lags=False, before=each["backfill"]).parts(each["name"])
            )
            sql = f"""SELECT name, of_target, nullif(max(chance), 0)::DOUBLE AS chance_then
                      FROM ({labelled}) LEFT JOIN ({" UNION ALL ".join(then)}) USING (of_target)
                      WHERE name = $name AND backfill = $backfill GROUP BY name, of_target
                      QUALIFY count(chance_then) OVER () >= {MOSTLY_SAMPLED} * count(*) OVER ()"""
            found.append(ask(sql, each).rename_columns(_SCHEMA.names).cast(_SCHEMA))
    return pa.concat_tables(found)
