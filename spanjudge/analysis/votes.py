"""What each reviewer said of a target, and what counts as people's verdict where several did."""

from collections import Counter
from collections.abc import Mapping

from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.storage.annotations import IDS, IS_PICKED, PICKED, Scope
from spanjudge.storage.label_chances import SAMPLED_AT
from spanjudge.storage.reader import Reader
from spanjudge.storage.sampling import weight
from spanjudge.storage.views import literal, of_people
from spanjudge.storage.views.results import unit_key

TRUE_OR_FALSE = {"true": 1, "false": 0}  # the choices of an evaluator that names none
NAME = f"trim(regexp_replace(identifier, '^{PICKED}', ''))"
REVIEWER = f"lower({NAME})"  # names that differ only in letter case are one person's


def label_weight(own_weight: str, chance: str) -> str:
    """SQL for how many targets a label stands for. A later backfill judges more of them, but labels none."""
    return f"greatest({own_weight}, {weight(chance)})"


def has_peoples_labels(reader: Reader) -> bool:
    return bool(reader.rows("SELECT 1 FROM annotation_rows WHERE annotator = 'human' LIMIT 1"))


def peoples_labels(evaluator: MonitorEvaluator, prefix: str) -> str:
    """SQL with the newest label and score that a person gave each target under the evaluator's name."""
    scope = evaluator.spec.scope
    return f"""SELECT {", ".join(IDS[scope])}, label AS {prefix}_label, score AS {prefix}_score
               FROM ({of_people(evaluator.name, scope)})"""


def peoples_rows(name: str, scope: Scope) -> str:
    """SQL with all that people have stored under this name, even what they have replaced."""
    return f"""SELECT *, {REVIEWER} AS reviewer, NOT {IS_PICKED} AS at_random FROM placed_annotations
               WHERE annotator = 'human' AND name = {literal(name)} AND scope = '{scope}'"""


def votes(evaluator: MonitorEvaluator) -> str:
    return votes_under(evaluator.name, evaluator.spec.scope, evaluator.info.choices)


def votes_under(name: str, scope: Scope, choices: Mapping[str, float | None]) -> str:
    """SQL with each reviewer's newest verdict on each target.

    Of a target's that are `at_random`, one `stands`: the commonest, and in a tie the one that was given first.
    `chance` is the lowest probability that the target had when it was labelled, if that is known.
    """
    ids = ", ".join(IDS[scope])
    then = f"SELECT of_target, max(chance_then) AS chance_then FROM label_chances WHERE of_name = {literal(name)}"
    return f"""
        SELECT *, at_random AND 1 = row_number() OVER (
                      PARTITION BY {ids}, at_random ORDER BY alike DESC, first_seq) AS stands
        FROM (SELECT *, count(*) OVER (PARTITION BY {ids}, at_random, said) AS alike,
                     alike < count(*) OVER (PARTITION BY {ids}, at_random) AS disputed
              FROM (SELECT {ids}, reviewer, {NAME} AS spelled, identifier, at_random, status, label, score,
                           explanation, received_at, seq, {_said(choices)} AS said, min(seq) OVER own AS first_seq,
                           min(coalesce({SAMPLED_AT}, chance_then)) OVER (PARTITION BY {ids}, at_random) AS chance
                    FROM ({peoples_rows(name, scope)})
                    LEFT JOIN ({then} GROUP BY 1) ON of_target = {unit_key("scope")}
                    WINDOW own AS (PARTITION BY {ids}, reviewer, at_random)
                    QUALIFY row_number() OVER (own ORDER BY seq DESC) = 1)
              WHERE status = 'ok' AND (label IS NOT NULL OR score IS NOT NULL))"""


def standing_verdicts(evaluator: MonitorEvaluator, prefix: str) -> str:
    """SQL with people's label and score for each target that they labelled at random, and whether they differed."""
    columns = ", ".join(f"{name} AS {prefix}_{name}" for name in ("label", "score", "disputed", "chance"))
    return f"SELECT {', '.join(IDS[evaluator.spec.scope])}, {columns} FROM ({votes(evaluator)}) WHERE stands"


def labels_by_score(choices: Mapping[str, float | None]) -> dict[float, str]:
    """The choice that a person's score stands for. A score that several choices share stands for none."""
    uses = Counter(choices.values())
    return {score: label for label, score in choices.items() if score is not None and uses[score] == 1}


def _said(choices: Mapping[str, float | None]) -> str:
    """The same for two verdicts that mean the same, be they given as a label or as its score."""
    choices, label = choices or TRUE_OR_FALSE, "lower(trim(label))"
    by_score = " ".join(
        f"WHEN score = {score} THEN lower({literal(choice)})" for score, choice in labels_by_score(choices).items()
    )
    known = ", ".join(f"lower({literal(choice)})" for choice in choices)
    return f"CASE WHEN {label} IN ({known}) THEN {label} {by_score} ELSE coalesce({label}, score::TEXT) END"
