"""Finds topics in a sample of the traces, stores them, and labels every trace."""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import numpy as np

from spanjudge.analysis.topics import naming
from spanjudge.analysis.topics.clustering import cluster, gather
from spanjudge.analysis.topics.summary import Fitted
from spanjudge.analysis.topics.texts import Text, as_dict, read_texts
from spanjudge.errors import SpanjudgeError, UsageError
from spanjudge.evaluators.embeddings import LOCAL_MODEL, can_embed_locally, local_model
from spanjudge.evaluators.judge.client import Judge
from spanjudge.evaluators.judge.hooks import judge_hooks
from spanjudge.evaluators.result import EvaluationError
from spanjudge.evaluators.runner import run_each
from spanjudge.evaluators.topic_model import NO_TOPIC, TFIDF, Centres, Vectors, embed_by_judge, embed_here
from spanjudge.evaluators.topics import TEXT_FIELDS, Topic
from spanjudge.execution.topic_source import StoredTopics
from spanjudge.privacy.tombstones import Tombstones
from spanjudge.scheduler.spending.budget import Budget
from spanjudge.scheduler.spending.reply_cache import Replies
from spanjudge.storage.annotations import Annotation
from spanjudge.storage.filters import parse_filter
from spanjudge.storage.history import read_history
from spanjudge.storage.sampling import Window
from spanjudge.storage.topics import Fit, Label, TopicExample, TopicStore
from spanjudge.store import Store

SAMPLE = 5_000  # clustering takes memory by the square of this
FEWEST_TEXTS = 10
MOST_GROUPS = 20
NAMES_AT_ONCE = 8
LOCAL = "local"


@dataclass(frozen=True)
class MeteredJudge:
    judge: Judge
    budget: Budget

    def metering(self) -> AbstractContextManager[None]:
        return judge_hooks(meter=self.budget)


@dataclass
class _Found:
    """The topics of a sample, before they have labels."""

    texts: list[list[Text]] = field(default_factory=list)  # by topic
    groups: list[int] = field(default_factory=list)
    examples: list[TopicExample] = field(default_factory=list)


class Fitting:
    """One run. `embed` is a judge, `local`, `tfidf`, or None for the local model if it can be had."""

    def __init__(
        self, store: Store, name: str, of: str, *, embed: MeteredJudge | str | None, namer: MeteredJudge | None
    ) -> None:
        self._store, self._name, self._of, self._namer = store, name, of, namer
        self._topics, self._source = TopicStore(store.folder.path), StoredTopics(store.folder.path, name)
        self._earlier, self._redact = self._topics.fit(name), self._source.redactor()
        self._asked, self._paid = embed, embed if isinstance(embed, MeteredJudge) else None
        self._notes: list[str] = []
        self._kept_names = 0
        adoption = read_history(store.folder.path).newest().get(name)
        is_ours = adoption and (adoption.evaluator_spec or {}).get("use") == Topic.NAME and adoption.scope == "trace"
        self._adoption = adoption if is_ours else None
        self._check_name(is_taken=bool(adoption) and not is_ours)

    async def run(self, where: str | None, window: Window) -> Fitted:
        as_of = self._store.folder.inbox.progress().written_seq
        batches = read_texts(self._store.reader, self._of, parse_filter(where), window, self._redact)
        sample, rest = _sample(batches)
        if len(sample) < FEWEST_TEXTS:
            kind = self._of if self._of in TEXT_FIELDS else f"explanation of a failure from {self._of}"
            raise UsageError(f"topics need at least {FEWEST_TEXTS} traces with an {kind}, and {len(sample)} have one")
        self._embedder = self._choose_embedder()
        stored = self._stored_labels()
        known = await self._fit(sample, stored)
        labelled, stopped = 0, None
        for batch in itertools.chain([sample], rest):
            try:
                await self._label(batch, known if batch is sample else None, stored, as_of)
            except EvaluationError as error:
                stopped = str(error)
                break
            labelled += sum(bool(each.text) for each in batch)
        if self._earlier and self._earlier.of != self._of:
            self._store.annotate([self._row(Text(id, None, 0, ""), None, as_of) for id in stored])
        budgets = [each.budget for each in (self._paid, self._namer) if each]
        cost_usd = None if any(each.has_unpriced_calls for each in budgets) else sum(each.usd for each in budgets)
        found = sum(topic.group is not None for topic in self._topics.topics(self._name))
        return Fitted(labelled, len(sample), found, self._kept_names, self._embedder, cost_usd, stopped, self._notes)

    def _check_name(self, *, is_taken: bool) -> None:
        if not re.fullmatch(r"[\w-]{1,64}", self._name):
            raise UsageError(f"a name has up to 64 letters, digits, dashes and underscores, unlike {self._name!r:.80}")
        sql = "SELECT 1 FROM annotation_rows WHERE name = ? AND status = 'ok' AND annotator <> 'human' LIMIT 1"
        if is_taken or not (self._earlier or self._adoption or not self._store.reader.rows(sql, [self._name])):
            raise UsageError(f"there are other results named {self._name!r}; give the topics another name")

    def _choose_embedder(self) -> str:
        if self._paid:
            return self._paid.judge.model
        if self._asked == TFIDF:
            return TFIDF
        try:
            if not can_embed_locally():
                raise EvaluationError("the local model, which finds better topics, needs `pip install fastembed`")
            local_model()
        except EvaluationError as error:
            if self._asked == LOCAL:
                raise SpanjudgeError(str(error)) from None
            self._notes.append(str(error))
            return TFIDF
        return LOCAL_MODEL

    async def _embed(self, texts: Sequence[str]) -> list[Vectors]:
        if self._paid is None:
            return embed_here(self._embedder, texts)
        with self._paid.metering():
            return await embed_by_judge(self._paid.judge, texts)

    async def _fit(self, sample: Sequence[Text], stored: dict[str, str]) -> list[Vectors]:
        """Store the topics of the sample, and return the vectors of its distinct texts."""
        texts = _by_text(sample)
        try:
            embedded = await self._embed(list(texts))
        except EvaluationError as error:
            raise SpanjudgeError(f"the texts could not be embedded, and nothing was changed: {error}") from None
        if self._embedder == LOCAL_MODEL and embedded[-1].are_ngrams:
            count = len(embedded[-1].places)
            self._notes.append(f"TF-IDF was used for {count:,} sampled texts in languages that the model cannot read")
        found = _find(list(texts.values()), embedded)
        earlier = {}
        if self._earlier and self._earlier.of == self._of:
            if (model := self._source.model()) and model.embedder == self._embedder:
                labels = zip(texts.values(), model.assign(embedded), strict=True)
                earlier = {each.trace_id: label for same, label in labels for each in same}
            earlier |= {each.trace_id: stored[each.trace_id] for each in sample if each.trace_id in stored}
        topics = list(zip(await self._names(found.texts, earlier), found.groups, strict=True))
        fit = Fit(self._of, self._embedder, self._paid.judge.name if self._paid else None)
        self._topics.save(self._name, fit, topics, found.examples, Tombstones(self._store.folder).traces_among)
        return embedded

    async def _names(self, topics: Sequence[Sequence[Text]], earlier_label: dict[str, str]) -> list[Label]:
        words, stored = naming.distinctive_words(topics), {each.label: each for each in self._topics.topics(self._name)}
        kept = {
            place: label
            for place, text in naming.continued(topics, earlier_label).items()
            if text in stored and (label := naming.kept(stored[text], words[place], self._redact))
        }
        labels = dict(kept)
        unnamed = [place for place in range(len(topics)) if place not in kept or kept[place].named_by != "judge"]
        shown = {place: naming.shown_to_judge(topics[place]) for place in unnamed}
        for place, name in (await self._ask(shown)).items():
            if label := naming.of_judge(name, shown[place], {each.text for each in labels.values()}):
                labels[place] = label
        for place in range(len(topics)):
            if place not in labels:
                labels[place] = naming.of_words(words[place], {each.text for each in labels.values()})
        self._kept_names = sum(labels[place] is label for place, label in kept.items())
        return [labels[place] for place in range(len(topics))]

    async def _ask(self, shown: dict[int, list[Text]]) -> dict[int, str]:
        """The judge's names, for as many topics as it and the budget allow."""
        if not (namer := self._namer):
            return {}
        replies, errors = Replies(self._store.folder), []

        async def ask(texts: list[Text]) -> str:
            cache = replies.about([each.trace_id for each in texts], seq=min(each.seq for each in texts))
            try:
                with judge_hooks(cache=cache, meter=namer.budget):
                    name = await naming.ask_for_name(namer.judge, texts)
            except EvaluationError as error:
                errors.append(str(error))
                return ""
            return self._redact(name) if self._redact else name

        names = await run_each(shown.values(), ask, concurrency=NAMES_AT_ONCE)
        if errors:
            self._notes.append(
                f"{len(errors)} of the topics are named by their words, and not by the judge: {errors[0]}"
            )
        return dict(zip(shown, names, strict=True))

    def _stored_labels(self) -> dict[str, str]:
        sql = """SELECT trace_id, label FROM chosen_results
                 WHERE name = ? AND scope = 'trace' AND annotator = 'code' AND label IS NOT NULL AND current"""
        return as_dict(self._store.reader.table(sql, [self._name]))

    async def _label(
        self, batch: Sequence[Text], embedded: list[Vectors] | None, stored: dict[str, str], as_of: int
    ) -> None:
        """Store the labels that have changed. Each trace of the batch is taken out of `stored`."""
        texts = list(_by_text(batch))
        embedded = embedded or await self._embed(texts)
        if (model := self._source.model()) is None:
            raise SpanjudgeError("no topics were found: too few of the texts are alike")
        if (model.of, model.embedder) != (self._of, self._embedder):
            raise SpanjudgeError(f"another run has replaced the topics {self._name!r} meanwhile")
        labels = dict(zip(texts, model.assign(embedded), strict=True))
        changed = [each for each in batch if stored.pop(each.trace_id, None) != labels.get(each.text)]
        self._store.annotate([self._row(each, labels.get(each.text), as_of) for each in changed])

    def _row(self, trace: Text, label: str | None, as_of: int) -> Annotation:
        """Where a monitor assigns these topics, the row is one of its own, so that the newer of the two counts."""
        return Annotation(
            name=self._name,
            scope="trace",
            trace_id=trace.trace_id,
            session_id=trace.session_id,
            status="ok" if label else "skipped",
            label=label,
            explanation=None if label else f"it was not among the traces that were grouped by {self._of}",
            annotator="code",
            version=self._adoption.version if self._adoption else None,
            monitor=self._adoption.monitor if self._adoption else None,
            target_seq=trace.seq or None,
            as_of=as_of,
        )


def _sample(batches: Iterator[list[Text]]) -> tuple[list[Text], Iterator[list[Text]]]:
    """The first traces that have a text, and all the others."""
    sample: list[Text] = []
    others: list[list[Text]] = []
    for batch in batches:
        chosen = [each for each in batch if each.text][: SAMPLE - len(sample)]
        sample += chosen
        ids = {each.trace_id for each in chosen}
        others.append([each for each in batch if each.trace_id not in ids])
        if len(sample) == SAMPLE:
            break
    return sample, itertools.chain(others, batches)


def _by_text(traces: Sequence[Text]) -> dict[str, list[Text]]:
    found: dict[str, list[Text]] = {}
    for each in traces:
        if each.text:
            found.setdefault(each.text, []).append(each)
    return found


def _find(traces: Sequence[list[Text]], embedded: Sequence[Vectors]) -> _Found:
    """`traces` has those of each distinct text. Each kind of vector has topics and groups of its own."""
    found = _Found()
    clustered = [cluster(each.matrix, np.array([len(traces[place]) for place in each.places])) for each in embedded]
    total = sum(int(topics.max()) + 1 for topics in clustered)
    for vectors, topics in zip(embedded, clustered, strict=True):
        if not (count := int(topics.max()) + 1):
            continue
        first, most = len(found.texts), max(1, MOST_GROUPS * count // total)
        groups = gather(Centres(vectors.matrix, topics).matrix, most)
        found.groups += (groups + len(set(found.groups))).tolist()
        found.texts += [[] for _ in range(count)]
        for place, topic, vector in zip(vectors.places, topics.tolist(), vectors.as_bytes(), strict=True):
            if topic != NO_TOPIC:
                topic += first
                found.texts[topic] += traces[place]
            found.examples += [
                TopicExample(topic, e.trace_id, e.seq, vectors.are_ngrams, vector) for e in traces[place]
            ]
    return found
