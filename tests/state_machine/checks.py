"""What must hold after every step: each way of reading the results agrees with the model, and with the others."""

from collections import Counter, defaultdict
from functools import cached_property

import pandas as pd
import pytest

from tests.state_machine.model import LAG_LIMIT_S, SCORES
from tests.state_machine.world import FOLLOW_UP, MONITOR, NAME

STAGE_OF_STATUS = {"ok": "scored", "error": "failed", "skipped": "skipped"}


class Checks:
    """One look at the product. Nothing is read twice."""

    def __init__(self, model, world):
        self.model, self.world, self._id = model, world, f"{model.scope}_id"

    def run(self):
        self.stored_verdicts_are_the_judges()
        self.results_hold_the_row_that_counts()
        self.weights_are_those_of_the_sample()
        self.filters_frames_and_the_api_read_results()
        self.the_report_is_the_weighted_mean()
        self.money_is_counted_capped_and_spent_once()
        if "follow-up" in self.model.features:
            self.a_result_triggers_the_follow_up()
        if self.model.exists:
            self.the_ledger_adds_up()
            self.work_is_done_or_shows_as_lag()

    @cached_property
    def stored(self):
        """By version's keyword and target: the status, the label and the prompt that was judged."""
        keywords = {version: keyword for keyword, version in self.world.versions.items()}
        stored = {keyword: {} for keyword in self.world.versions}
        for row in self.world.store.rows("FROM annotations WHERE name = ? AND annotator <> 'human'", [NAME]):
            own, prompt = stored[keywords[row["version"]]], row["explanation"] if row["status"] == "ok" else None
            assert row[self._id] not in own
            own[row[self._id]] = (row["status"], row["label"], prompt)
        return stored

    @property
    def current(self):
        return self.stored[self.model.definition.keyword]

    @cached_property
    def results(self):
        return self._all_results[NAME]

    @cached_property
    def _all_results(self):
        results = defaultdict(dict)
        for row in self.world.store.rows("FROM results"):
            assert row[self._id] not in results[row["name"]]
            results[row["name"]][row[self._id]] = row
        return results

    @cached_property
    def weights(self):
        return {target: row["weight"] for target, row in self.results.items() if row["weight"]}

    @cached_property
    def ledger(self):
        return self.world.api("GET", f"/monitors/{MONITOR}/ledger")

    @cached_property
    def report(self):
        lines = self.world.project.cli("report", MONITOR, "--json").json
        assert {line["version"] for line in lines} <= set(map(self.world.versions.get, self.model.keywords_by_rank()))
        (current,) = (line for line in lines if line["current"])
        return current

    def unfinished(self):
        """The targets that are owed a result for their latest answer, and have none."""
        owed = self.model.owed() | self.model.awaiting_a_rule()
        return {target for target in owed if self.current.get(target) != self.model.outcome(target)}

    def stored_verdicts_are_the_judges(self):
        paid = {payment.prompt for payment in self.model.paid} - {None}
        for keyword, outcomes in self.stored.items():
            for target, outcome in outcomes.items():
                assert outcome in [call.outcome(keyword) for call in self.model.calls[target]]
                assert outcome[2] is None or outcome[2] in paid
        for keyword, target, _ in (prompt.split("|") for prompt in paid):
            assert target in self.stored[keyword], "a reply was paid for and not stored"

    def results_hold_the_row_that_counts(self):
        expected = {}
        for rank, keyword in reversed(list(enumerate(self.model.keywords_by_rank()))):
            for target, (status, label, _) in self.stored[keyword].items():
                expected[target] = (status, label, SCORES.get(label), self.world.versions[keyword], rank == 0)
        expected |= {target: ("ok", label, SCORES[label], None, True) for target, label in self.model.labels.items()}
        columns = ("status", "label", "score", "version", "current")
        assert {target: tuple(map(row.get, columns)) for target, row in self.results.items()} == expected

    def weights_are_those_of_the_sample(self):
        model = self.model
        verdicts = {target for target, row in self.results.items() if row["current"] and row["status"] == "ok"}
        assert verdicts & model.owed() <= set(self.weights) <= verdicts & model.allowed()
        for target, weight in self.weights.items():
            assert model.least_rate(target) - 1e-9 <= 1 / weight <= model.highest_rate(target) + 1e-9
            assert model.calls[target][0].sample_hash < 1 / weight

    def filters_frames_and_the_api_read_results(self):
        columns = ("label", "score", "version", "current")
        expected = {target: tuple(map(row.get, columns)) for target, row in self.results.items()}
        served = self.world.api("GET", "/results", name=NAME, limit=1_000)["data"]
        assert {row[self._id]: tuple(map(row.get, columns)) for row in served} == expected

        where = f"kind = 'LLM' AND (annotations['{NAME}'].score = 1 OR NOT annotations['{NAME}'].current)"
        frame = self.world.store.spans(where).get_spans_dataframe()
        framed = {
            row[self._id]: tuple(None if pd.isna(value := row[f"eval.{NAME}.{name}"]) else value for name in columns)
            for row in frame.to_dict("records")
        }
        assert framed == {target: row for target, row in expected.items() if row[1] == 1 or not row[3]}

    def the_report_is_the_weighted_mean(self):
        """Of the judge's verdicts, also where a person's has taken their place in `results`."""
        scores = {target: SCORES[label] for target, (_, label, _) in self.current.items() if label}
        weights = {target: weight for target, weight in self.weights.items() if target in scores}
        total = sum(scores[target] * weight for target, weight in weights.items())
        mean = self._caught_up(total, weights, scores) if weights else None
        version = self.world.versions[self.model.definition.keyword]
        assert (self.report["version"], self.report["n"], self.report["mean"]) == (version, len(weights), mean)

        reviewed = [SCORES[label] == scores[target] for target, label in self.model.labels.items() if target in weights]
        assert (self.report["agreement"] or {"n": 0})["n"] == len(reviewed)

    def _caught_up(self, total, weights, scores):
        """A rule's results may also stand for its targets that wait, but for no more weight than those can have."""
        model, whole = self.model, sum(weights.values())
        of_rules = {scores[target] for target in weights if model.meets_a_rule(target)}
        waiting = (target for target in model.allowed() & model.backlog if model.meets_a_rule(target))
        # A target is in the sample only if its hash is under its rate.
        rates = (max(model.least_rate(target), model.calls[target][0].sample_hash) for target in waiting)
        extra = sum(1 / rate for rate in rates) if self.report["waiting"] else 0
        means = [total / whole, *((total + score * extra) / (whole + extra) for score in of_rules)]
        return pytest.approx((min(means) + max(means)) / 2, abs=(max(means) - min(means)) / 2 + 1e-9)

    def the_ledger_adds_up(self):
        model, ledger = self.model, self.ledger
        assert (ledger["paused"], ledger["scored"]) == (model.paused, self.report["n"])
        assert all(ledger[stage] == self.report[stage] for stage in ("failed", "skipped", "waiting"))

        def stages(targets):
            return Counter(STAGE_OF_STATUS.get(self.current.get(target, [None])[0], "waiting") for target in targets)

        least, most = stages(model.owed()), stages(model.allowed())
        for stage in ("waiting", *STAGE_OF_STATUS.values()):
            assert least[stage] <= ledger[stage] <= most[stage], stage
        roots = len(model.conversations) if model.scope == "span" else 0
        assert ledger["seen"] + ledger["not_seen"] == len(model.calls) + roots
        unmatched = roots + sum(not model.matches(target) for target in model.calls)
        assert unmatched - ledger["not_seen"] <= ledger["filtered_out"] <= unmatched

    def a_result_triggers_the_follow_up(self):
        """Whether a person gave it, or a version that is current, older or current again; never a trial."""
        model, found = self.model, self._all_results[FOLLOW_UP]
        triggered = {target for target, row in self.results.items() if row["label"] == "no"}
        assert {target for target, row in found.items() if row["weight"]} <= triggered
        for target in triggered:
            call = model.calls[target][-1]
            if call.conversation not in model.rootless and model.now_s > model.due_s(target):
                score = None if call.output is None else "sorry" in call.output
                assert target in found
                weight = found[target]["weight"]
                assert (found[target]["score"], weight is None) == (score, score is None)
                # It has the best chance that any version of the first step gave it.
                assert weight is None or (
                    1 <= weight <= self.weights.get(target, weight) and call.sample_hash < 1 / weight
                )

    def the_commands_and_the_api_agree(self):
        """The other checks read the report from the command and the ledger from the API. This does the reverse."""
        lines = self.world.api("GET", f"/monitors/{MONITOR}/report")["data"]
        assert _figures(lines[0]) == pytest.approx(_figures(self.report))
        (ledger,) = (each for each in self.world.project.cli("status", "--json").json if each["monitor"] == MONITOR)
        assert _figures(ledger) == pytest.approx(_figures(self.ledger))

    def money_is_counted_capped_and_spent_once(self):
        model = self.model
        assert model.spent_usd(budgeted=True) <= model.cap_usd
        prompts = Counter(payment.prompt for payment in model.paid if payment.prompt)
        assert [prompt for prompt, times in prompts.items() if times > 1] == []
        if model.exists:
            assert self.ledger["usd_today"] == pytest.approx(model.spent_usd())
            assert self.ledger["usd_total"] == pytest.approx(sum(payment.usd for payment in model.paid))

    def work_is_done_or_shows_as_lag(self):
        model, lag_s = self.model, self.ledger["lag_s"]
        (alert,) = self.world.api("GET", "/alerts")["data"]
        if model.is_idle:
            assert (self.unfinished(), self.ledger["waiting"], lag_s, alert["firing"]) == (set(), 0, 0, False)
        elif not model.paused:
            waited_s = max((model.now_s - model.due_s(target) for target in self.unfinished()), default=0)
            assert lag_s >= waited_s
            assert alert["firing"] or waited_s <= LAG_LIMIT_S


def _figures(row):
    return {name: value for name, value in row.items() if isinstance(value, int | float)}
