"""The weight of each result in a folder."""

from collections.abc import Sequence

from spanjudge.storage.folder import Folder
from spanjudge.storage.history import VersionKey, merged, read_history
from spanjudge.storage.samples import Samples
from spanjudge.storage.sampling import (
    weight,
)
from spanjudge.storage.views import TARGET_KEY, literal
from spanjudge.storage.views.imported import RATE
from spanjudge.storage.views.results import unit_key


def weights(folders: Sequence[Folder]) -> str:
    """SQL with the `weight` of each `target` that is in the sample of an evaluator's current version.

    Samples nest, so a target that several monitors of one evaluator could take has the highest of their rates.
    That includes the monitors whose results were imported. While a rule's targets wait, `chance` is below `rate`.
    """
    current = {each.key for each in merged(read_history(folder.path) for folder in folders).current()}
    samples = [_imported_samples(current)]
    for number in range(len(folders)):
        samples += _samples(Samples(folders, number), current)
    return f"""SELECT name, scope, target, arg_max(monitor, (rate, monitor)) AS sampled_by, max(version) AS version,
                      max(rate) AS rate, max(rate * pace) AS chance, {weight("max(rate * pace)")} AS weight
               FROM ({" UNION ALL ".join(samples)}) GROUP BY name, scope, target"""


def _imported_samples(current: set[VersionKey]) -> str:
    """Of a name that no monitor has run here, the version that was made last stands for the current one."""
    versions = " ".join(
        f"WHEN name = {literal(name)} THEN scope = '{scope}' AND version = {literal(version)}"
        for name, scope, version in sorted(current)
    )
    newest = "(scope, version) = arg_max((scope, version), as_of) OVER (PARTITION BY name)"
    return f"""SELECT name, scope, version, {TARGET_KEY} AS target, monitor, {RATE} AS rate, 1 AS pace
               FROM annotation_rows WHERE {RATE} > 0
               QUALIFY {f"CASE {versions} ELSE {newest} END" if versions else newest}"""


def _samples(samples: Samples, current: set[VersionKey]) -> list[str]:
    return [
        f"""SELECT {literal(each.name)}, scope, {literal(each.version)}, {TARGET_KEY}, {literal(each.monitor)},
                   rate0, pace0
            FROM (SELECT *, '{each.scope}' AS scope FROM ({samples.with_paces(samples.targets([each]), [each])}))
            WHERE sample_hash < rate0 AND pace0 > 0"""
        for each in samples.history.current()
        if each.key in current and samples.exist
    ]


def result_chances(folders: Sequence[Folder]) -> str:
    """SQL with the `chance` that a target had of a result of any version, or 0 if every sample left it out."""
    found = ["SELECT '' AS name, '' AS scope, '' AS trace_id, '' AS span_id, '' AS session_id, 0::DOUBLE AS chance"]
    for number in range(len(folders)):
        samples = Samples(folders, number)
        found += [
            f"SELECT {literal(name)}, '{part.scope}', trace_id, span_id, session_id, now * factor FROM ({part.rows})"
            for name in samples.history.newest()
            for part in samples.parts(name)
        ]
    return f"""SELECT name, scope, {unit_key("scope")} AS of_target, max(chance) AS chance
               FROM ({" UNION ALL ".join(found)}) GROUP BY ALL"""
