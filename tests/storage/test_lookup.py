import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from spanjudge.errors import QueryError
from spanjudge.storage import compaction, lookup
from spanjudge.storage.annotations import Annotation
from spanjudge.storage.browse.annotations import annotations, concerning
from spanjudge.storage.reader import QUERIES_PER_DATABASE
from tests.otlp import span

FIRST, SECOND = f"{1:032x}", f"{2:032x}"


@pytest.fixture(params=[0, compaction.TIERS[0].under_bytes], ids=["small files", "files that are learned"])
def padding(request):
    return random.Random(1).randbytes(request.param).hex()


def test_a_trace_or_session_is_found_in_every_file_that_has_a_part_of_it(project, padding):
    reader = project.store.reader
    for trace_id, session_id in ((FIRST, "a"), (SECOND, "a"), (FIRST, None)):
        project.send(span(kind="TOOL", trace_id=trace_id, session_id=session_id, output=padding))
        lookup.members(reader, "trace", [FIRST])  # what it learns now must not hide later files
    seqs = [seq for (seq,) in project.sql("SELECT seq FROM spans ORDER BY seq")]

    assert sorted(lookup.members(reader, "trace", [FIRST])) == [seqs[0], seqs[2]]
    assert sorted(lookup.members(reader, "session", ["a"])) == seqs
    assert lookup.members(reader, "trace", [f"{3:032x}"]) == []


def test_a_trace_has_its_own_annotations_even_if_its_session_is_named_after_another(project, padding):
    targets = {
        "its span": {"scope": "span", "span_id": f"{1:016x}"},
        "it": {"scope": "trace", "trace_id": FIRST},
        "its session": {"scope": "session", "session_id": SECOND},
        "another trace": {"scope": "trace", "trace_id": SECOND},
        "another session": {"scope": "session", "session_id": FIRST},
    }
    for name, target in targets.items():
        project.store.annotate([Annotation(name=name, annotator="code", score=1, explanation=padding, **target)])
    project.send(span(trace_id=FIRST, span_id=1, session_id=SECOND), span(trace_id=SECOND, session_id=FIRST))
    reader = project.store.reader

    found = annotations(
        reader, concerning(reader, lookup.members(reader, "trace", [FIRST])), span_id=f"{1:016x}", limit=10
    )

    assert [row["name"] for row in found] == ["its span", "it", "its session"]


def test_queries_under_way_outlive_a_renewal_of_the_database_and_the_new_one_is_as_confined(project):
    project.send(span())
    reader, count = project.store.reader, 2 * QUERIES_PER_DATABASE
    project.write("private.csv", "a\n1\n")

    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(reader.rows, ["SELECT count(*) AS n FROM span_rows"] * count))

    assert found == [[{"n": 1}]] * count
    with pytest.raises(QueryError, match="disabled"):
        list(reader.free_sql(f"FROM '{project.path / 'private.csv'}'"))
