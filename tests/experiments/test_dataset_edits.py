"""Changing a dataset: each change is a version, and none undoes another unseen."""

import json

import pytest

from spanjudge import UsageError, add_traces, create_dataset, get_dataset, get_experiment, run_experiment
from spanjudge.errors import Conflict
from tests.otlp import span

ROWS = [{"id": id, "input": f"{id}?", "expected": f"{id}!"} for id in "abc"]


@pytest.fixture
def faq(project):
    return create_dataset("faq", ROWS, store=project.store)


def shown(project, version=None):
    return [(each.id, each.expected) for each in get_dataset("faq", version, store=project.store)]


def test_an_edited_example_keeps_its_place_and_earlier_versions_stay(project, faq):
    project.cli("dataset", "edit", "faq", "a", "--expected", "007")
    project.cli("dataset", "edit", "faq", "a", "--values", '{"expected": [7]}')
    project.cli("dataset", "edit", "faq", "a", "--values", '{"expected": [7]}')
    assert "v4: 0 added, 0 changed, 0 there already, 1 removed" in project.cli("dataset", "remove", "faq", "b").out

    assert shown(project) == [("a", [7]), ("c", "c!")]
    assert shown(project, 2) == [("a", "007"), ("b", "b!"), ("c", "c!")]
    assert get_dataset("faq", 1, store=project.store) == faq
    assert "has no example 'b'" in project.cli("dataset", "remove", "faq", "a", "b", code=2).err
    assert "needs an input" in project.cli("dataset", "edit", "faq", "--expected", "x", code=2).err
    assert "--values takes" in project.cli("dataset", "edit", "faq", "a", "--values", '{"expcted": 1}', code=2).err


def test_a_row_that_is_taken_out_of_the_file_is_removed_on_request(project, faq):
    project.write("faq.json", json.dumps(project.cli("dataset", "show", "faq", "--json").json[1:]))
    project.write("none.json", "[]")

    assert "lacks 1 example that faq still has; --replace" in project.cli("dataset", "add", "faq", "faq.json").err
    assert project.cli("dataset", "add", "faq", "faq.json", "--replace", "--json").json["removed"] == 1
    project.cli("dataset", "add", "faq", "none.json", "--replace", code=2)
    assert shown(project) == [("b", "b!"), ("c", "c!")]


def test_edits_of_different_examples_merge_and_those_of_one_are_refused(project, faq):
    stored = project.store.workspace.datasets
    project.write("old.json", json.dumps(ROWS))
    stored.edit("faq", [{"id": "a", "expected": "mine"}], description="Mine", based_on=1)
    stored.edit("faq", [{"id": "b", "expected": "yours"}], based_on=1)

    for change in ({"examples": [{"id": "a", "input": "?"}]}, {"remove": ["a"]}, {"description": "Yours"}):
        with pytest.raises(Conflict, match="since version 1"):
            stored.edit("faq", **change, based_on=1)
    with pytest.raises(Conflict):
        stored.delete("faq", based_on=2)
    assert "and 1 more since" in project.cli("dataset", "add", "faq", "old.json", "--based-on", "1", code=1).err
    assert shown(project) == [("a", "mine"), ("b", "yours"), ("c", "c!")]


def test_experiments_follow_a_rename_and_go_with_a_delete_only_on_request(project, faq):
    ran = run_experiment(faq, lambda input: input).id
    create_dataset("taken", ROWS, store=project.store)

    assert "already" in project.cli("dataset", "rename", "faq", "taken", code=1).err
    project.cli("dataset", "rename", "faq", "help")
    assert len(get_experiment(ran, store=project.store).runs) == 3
    with pytest.raises(UsageError, match="renamed or deleted"):
        run_experiment(faq, lambda input: input)
    assert "add --yes" in project.cli("dataset", "delete", "help", code=2).err
    assert "1 experiment ran on" in project.cli("dataset", "delete", "help", "--yes", code=1).err
    project.cli("dataset", "delete", "help", "--yes", "--with-experiments")
    assert project.cli("experiment", "list", "--json").json == []
    assert len(create_dataset("help", ROWS[:1], store=project.store)) == 1
    assert "with 1 version" in project.cli("dataset", "delete", "help", "--yes").out


def test_a_dataset_renamed_to_a_deleted_ones_name_is_not_taken_for_it(project, faq):
    project.cli("dataset", "delete", "faq", "--yes")
    ran = run_experiment(create_dataset("new", ROWS[:2], store=project.store), lambda input: input).id
    project.cli("dataset", "remove", "new", "a")

    project.cli("dataset", "rename", "new", "faq")

    assert (shown(project, 2), shown(project, 3)) == ([("a", "a!"), ("b", "b!")], [("b", "b!")])
    assert len(get_experiment(ran, store=project.store).to_dataframe()) == 2
    with pytest.raises(UsageError, match="renamed or deleted"):
        run_experiment(faq, lambda input: input)
    with pytest.raises(Conflict, match="renamed or deleted"):
        project.store.workspace.datasets.edit("faq", [{"id": "b", "expected": "stale"}], based_on=faq.version)


def test_an_empty_filter_adds_no_trace(project):
    project.send(span(input="Hi"))

    assert "the filter is empty" in project.cli("dataset", "add", "all", "--where", " ", code=2).err
    assert project.cli("dataset", "list", "--json").json == []


@pytest.mark.parametrize("how", [("delete", "faq", "--yes"), ("rename", "faq", "old")], ids=lambda how: how[0])
def test_a_new_dataset_is_not_taken_for_the_one_that_had_its_name(project, faq, how):
    stored = project.store.workspace.datasets
    project.cli("dataset", *how)
    assert create_dataset("faq", [{"id": "a", "input": "?", "expected": "new"}], store=project.store).version == 2

    with pytest.raises(UsageError, match="renamed or deleted"):
        run_experiment(faq, lambda input: input)
    with pytest.raises(Conflict, match="renamed or deleted"):
        stored.edit("faq", [{"id": "b", "expected": "stale"}], based_on=faq.version)
    with pytest.raises(Conflict):
        stored.delete("faq", based_on=faq.version)
    with pytest.raises(UsageError, match="has versions 2 to 2"):
        shown(project, 1)
    assert shown(project) == [("a", "new")]


def test_erasure_reaches_every_version_of_an_example_however_it_was_edited(project):
    project.send(span(trace_id=1, input="My secret is 4711"), span(trace_id=2, input="Hello"))
    add_traces("old", "true", store=project.store)
    stored, id = project.store.workspace.datasets, f"{1:032x}"
    stored.edit("old", [{"id": id, "expected": "Keep 4711 safe", "metadata": {}}])
    assert add_traces("old", "true", store=project.store).version == 2
    project.write("cut.csv", f"id,input\n{id},4711 again\n")
    project.cli("dataset", "add", "old", "cut.csv")
    stored.edit("old", remove=[id])
    stored.rename("old", "faq")

    project.cli("delete", "--where", f"trace_id = '{id}'", "--yes")

    assert [shown(project, version) for version in (1, 2, 3, 4)] == [[(f"{2:032x}", None)]] * 4
    assert b"4711" not in b"".join(file.read_bytes() for file in project.store.folder.path.glob("experiments.db*"))
