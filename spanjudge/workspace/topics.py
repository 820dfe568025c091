"""Topics: finding them, and reading each one's size, group, trend and scores."""

from typing import TYPE_CHECKING

from spanjudge.analysis.topics.summary import Fitted, Topics, summarise
from spanjudge.errors import UsageError, suggestion
from spanjudge.storage.filters import parse_filter
from spanjudge.storage.sampling import Window
from spanjudge.storage.topics import TopicStore
from spanjudge.workspace.backfills import Allowance
from spanjudge.workspace.operations import Service, operation

if TYPE_CHECKING:
    from spanjudge.analysis.topics.fitting import MeteredJudge
    from spanjudge.scheduler.spending.budget import SharedBudget

ACCOUNT = "(topics)"  # what its spend is recorded under, in place of a monitor


class TopicService(Service):
    @operation("read", catch_up=False)
    def names(self) -> list[str]:
        """The name of each set of topics, which is that of its annotations."""
        return TopicStore(self.workspace.store.folder.path).names()

    @operation("read")
    def summary(
        self, name: str = "topic", *, where: str | None = None, since: str | None = None, until: str | None = None
    ) -> Topics:
        """Each topic's size, group, trend and mean scores, among the traces that match."""
        return summarise(self.workspace.reader, name, parse_filter(where), Window.parse(since, until))

    @operation("admin")
    def fit(
        self,
        name: str = "topic",
        *,
        of: str | None = None,
        where: str | None = None,
        since: str | None = None,
        until: str | None = None,
        embed: str | None = None,
        judge: str | None = None,
        max_usd: Allowance | None = None,
    ) -> Fitted:
        """Find topics in a sample of the traces that match, and label them all.

        `of` is input, output or an evaluator's name, and `embed` is local, tfidf or a judge. `judge` names the topics.
        """
        from spanjudge.analysis.topics.fitting import LOCAL, Fitting
        from spanjudge.evaluators.runner import run_sync
        from spanjudge.evaluators.topic_model import TFIDF
        from spanjudge.scheduler.spending.budget import SharedBudget

        store, shared = self.workspace.store, SharedBudget(max_usd)
        self.workspace.apply_policy()
        if earlier := TopicStore(store.folder.path).fit(name):
            of, embed = of or earlier.of, embed or earlier.judge
        fitting = Fitting(
            store,
            name,
            of or "input",
            embed=embed if embed is None or embed in (LOCAL, TFIDF) else self._metered(embed, shared, LOCAL, TFIDF),
            namer=None if judge is None else self._metered(judge, shared),
        )
        return run_sync(fitting.run(where, Window.parse(since, until)))

    def _metered(self, name: str, shared: "SharedBudget", *other_choices: str) -> "MeteredJudge":
        from spanjudge.analysis.topics.fitting import MeteredJudge
        from spanjudge.evaluators.judge.client import Judge
        from spanjudge.scheduler.spending.budget import Budget

        config = self.workspace.config
        if name not in config.judges:
            hint = suggestion(name, [*other_choices, *config.judges])
            raise UsageError(f"the config has no judge {name!r:.80}{hint}")
        judge = Judge(config.judges[name], name=name)
        return MeteredJudge(judge, Budget.for_command(self.workspace.state, shared, ACCOUNT, judge, config.budget))
