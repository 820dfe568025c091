from spanjudge.collector.checking import check
from spanjudge.collector.limits import MAX_REPEATED_BYTES
from tests.otlp import request, span


def test_small_requests_that_share_a_huge_resource_are_written_in_several_batches(project):
    count, resource = 100, {"huge": "x" * (MAX_REPEATED_BYTES // 250)}
    bodies = [request(*(span(kind=None) for _ in range(count)), resource=resource) for _ in range(3)]
    project.store.write([check(body, "spans", "protobuf").entry for body in bodies])

    assert [file.rows for file in project.store.folder.tables["spans"].files()] == [2 * count, count]
