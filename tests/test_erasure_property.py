"""Whatever was done with a user's text, and in whatever order, erasure leaves no byte of it and all of the others'."""

import itertools
import logging
import os
import random
from pathlib import Path

import pytest

from spanjudge import Store, add_traces, get_dataset, run_experiment
from spanjudge.collector.checking import check
from spanjudge.collector.dead_letters import MAX_DEATHS
from spanjudge.storage.annotations import Annotation
from tests.judge_server import verdict
from tests.otlp import as_json, log_record, request, span
from tests.scheduler.configs import GROUNDED, answer, configure
from tests.scheduler.process import endpoint, extend_config, run_once
from tests.search import files_with, unclaimed
from tests.server import eventually
from tests.storage.test_retention import expire

USERS = ("ann", "bob")
CARD = "4111111111111111"
TEXT = {user: f"zq-said-by-{user}" for user in USERS}
REDACT = {"rules": ["email", "card"]}


class Life:
    """Each step is something that may happen to the users' traces."""

    def __init__(self, project, judge, hook, rng):
        self.project, self.rng, self.sent, self.numbers = project, rng, [], itertools.count(1)
        self.traces = {user: [] for user in USERS}
        self.redact = REDACT if rng.random() < 0.5 else {"rules": []}
        judge.respond = self.reply
        configure(project, GROUNDED, judge=judge)
        monitors = {scope: {"evaluators": ["e"], "scope": scope, "quiet": 0} for scope in ("trace", "session")}
        alerts = {"a": {"monitor": "trace", "webhook": hook.url, "threshold": 0.1}}
        extend_config(project, monitors=monitors, alerts=alerts)
        expire(project, after_days=0, redact=self.redact)
        run_once(project)

    def reply(self, asked):
        """It quotes the user, and for some traces is no verdict, which fails them."""
        quoted = " ".join(text for text in TEXT.values() if text in asked.prompt)
        return quoted if "3?" in asked.prompt and "4?" not in asked.prompt else verdict("hallucinated", quoted)

    def request(self, user, turns):
        self.traces[user] += (ids := [f"{next(self.numbers):032x}" for _ in range(turns)])
        named = {"session_id": f"chat-of-{user}@example.com", "attributes": {"user.id": f"{user}@example.com"}}
        roots = [answer(id, f"{TEXT[user]} {CARD}", span_id=id[16:], **named) for id in ids]
        children = [span(kind="TOOL", trace_id=id, parent_id=id[16:], input=TEXT[user]) for id in ids]
        return roots + children

    def entry(self):
        body = request(*(each for user in USERS for each in self.request(user, 6)))
        as_sent = (as_json(body), "spans", "json") if self.rng.random() < 0.5 else (body, "spans", "protobuf")
        self.sent.append(entry := check(*as_sent).entry)
        return entry

    def ingest(self):
        self.project.store.write([self.entry()])

    def leave_in_inbox(self):
        self.project.store.folder.inbox.put([self.entry()])

    def resend(self):
        self.project.store.folder.inbox.put(self.sent[:2])

    def kill_the_writer(self):
        folder = self.project.store.folder
        self.project.store.writer.catch_up()
        for name in ("spans-batch", folder.inbox.put([self.entry()])):
            (folder.path / f"decoding-{name}").write_text("." * MAX_DEATHS)
        self.project.store.writer.catch_up()

    def judge_and_alert(self):
        run_once(self.project, 300)

    def serve(self):
        """A real server stores and judges what waits. Returns its log."""
        self.leave_in_inbox()
        server = self.project.serve()
        judged = "SELECT count(*) FROM annotations WHERE scope = 'trace'"
        eventually(lambda: self.project.sql(judged) == [(sum(map(len, self.traces.values())),)])
        server.stop()
        return server.log

    def annotate(self):
        self.ingest()
        self.annotated = {user: ids[-1] for user, ids in self.traces.items()}
        for user, id in self.annotated.items():
            said = {"name": "note", "annotator": "human", "explanation": TEXT[user]}
            self.project.store.annotate(
                [
                    Annotation(scope="span", span_id=id[16:], **said),
                    Annotation(scope="session", session_id=f"chat-of-{user}@example.com", **said),
                    Annotation(scope="trace", trace_id=id, status="error", **said),
                ]
            )
            self.project.send_logs(log_record(body={"content": TEXT[user]}, trace_id=id, span_id=id[16:]))

    def add_to_dataset(self):
        add_traces("cases", None, limit=24, store=self.project.store)

    def experiment(self):
        def task(metadata):
            if self.rng.random() < 0.3:
                raise ValueError(metadata["original_output"])
            return metadata["original_output"]

        self.ingest()
        self.add_to_dataset()
        run_experiment(get_dataset("cases", store=self.project.store), task)

    def retention(self):
        expire(self.project, after_days=8, spans="7d", redact=self.redact)

    def restore_a_backup(self):
        self.project.cli("backup", "backup")
        if self.redact["rules"]:
            assert files_with(Path("backup"), CARD, "@example.com") == set()
        Path(".spanjudge").rename(f"lost-{next(self.numbers)}")
        Path("backup").rename(".spanjudge")
        self.restart()

    def restart(self):
        vars(self.project).pop("store", None)

    def rows_of(self, user):
        store, text = self.project.store, f"%{TEXT[user]}%"
        found = [
            store.rows(f"FROM {rows} r WHERE r::TEXT LIKE ? ORDER BY seq", [text])
            for rows in ("span_rows", "log_rows", "annotation_rows")
        ]
        examples = get_dataset("cases", store=store).examples
        letters = (store.folder.path / "dead-letters").glob("*")
        return (
            found,
            [example for example in examples if TEXT[user] in str(example.metadata)],
            {path.name: path.read_bytes().count(TEXT[user].encode()) for path in letters},
        )


STEPS = ["ingest", "leave_in_inbox", "resend", "kill_the_writer", "judge_and_alert", "judge_and_alert", "annotate"]
STEPS += ["add_to_dataset", "experiment", "retention", "retention", "restore_a_backup", "restart"]


@pytest.mark.parametrize("seed", range(int(os.environ.get("ERASURE_SEEDS", 2))))
def test_no_byte_of_an_erased_user_is_left_and_other_users_are_whole(project, judge, caplog, seed):
    caplog.set_level(logging.INFO, "spanjudge")
    rng = random.Random(seed)
    with endpoint() as hook:
        life = Life(project, judge, hook, rng)
        server_log = life.serve() if seed % 2 else ""
        life.ingest()
        for step in rng.sample(STEPS, len(STEPS)):
            getattr(life, step)()
    others, folder = life.rows_of("bob"), project.store.folder
    traces = ", ".join(f"'{id}'" for id in life.traces["ann"])
    filters = ["user_id = 'ann@example.com'", f"trace_id IN ({traces})", "session_id = 'chat-of-ann@example.com'"]
    assert files_with(folder.path, TEXT["ann"])

    assert project.cli("delete", "--where", filters[seed % 3], "--yes", "--json").json["traces"]

    private = (TEXT["ann"], "ann@example.com")
    assert files_with(folder.path, *private) == set()
    folder.inbox.put(
        [check(request(span(trace_id=life.annotated["ann"], input=TEXT["ann"])), "spans", "protobuf").entry]
    )
    project.cli("backup", "later")
    assert files_with(Path("later"), *private) == set()
    assert not any(text in caplog.text + server_log for text in (*private, CARD))
    for copy in (project.store, Store("later")):
        assert unclaimed(copy.folder) == []
    found, *rest = life.rows_of("bob")
    assert rest == list(others[1:])
    assert all(row in now for before, now in zip(others[0], found, strict=True) for row in before)
