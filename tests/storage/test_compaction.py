import json
import random

import pyarrow as pa
import pyarrow.parquet as pq

from spanjudge.collector.attribute_index import with_index
from spanjudge.storage import compaction
from spanjudge.storage.parquet import QUICK, TIGHT, read_file, tight_for, write_file
from spanjudge.storage.sampling import sample_hash
from tests.otlp import span


def noise(size):
    """Text that takes about `size` bytes on disk."""
    return random.Random(1).randbytes(size).hex()


def test_a_trickle_does_not_rewrite_a_larger_file_again_and_again(project):
    project.send(span(kind="TOOL", output=noise(300_000)))
    table = project.store.folder.tables["spans"]
    (large,) = table.files()
    assert compaction.TIERS[0].under_bytes <= large.size < compaction.TIERS[1].under_bytes

    for _ in range(compaction.TIERS[0].files):
        project.send(span())

    assert table.files()[0] == large
    assert len(table.files()) == 2


def test_small_files_of_many_rows_are_merged_only_when_they_are_tightened(project, monkeypatch):
    monkeypatch.setattr(compaction, "LONG_ROWS", 2)
    monkeypatch.setattr(compaction, "TIGHTENED_FROM_BYTES", 1)
    table = project.store.folder.tables["spans"]
    for _ in range(compaction.TIERS[0].files):
        project.send(span(), span())
    assert len(table.files()) == compaction.TIERS[0].files

    compaction.tighten(table, with_index)
    assert [file.rows for file in table.files()] == [2 * compaction.TIERS[0].files]


def test_tightening_keeps_every_row_is_done_once_and_joins_only_neighbours(project):
    table = project.store.folder.tables["spans"]

    def send_and_tighten(seed):
        project.send(span(kind="TOOL", output=random.Random(seed).randbytes(compaction.TIGHTENED_FROM_BYTES).hex()))
        rows = project.sql("FROM spans ORDER BY seq")
        while compaction.tighten(table, with_index):
            pass
        assert project.sql("FROM spans ORDER BY seq") == rows

    send_and_tighten(1)
    send_and_tighten(2)
    oldest, middle = table.files()
    table.replace([oldest], read_file(oldest.path), data_change=True)  # as an erasure does
    send_and_tighten(3)

    assert [(file.rows, file.is_tight) for file in table.files()] == [(1, True)] * 3
    assert table.files()[1] == middle


def test_tight_files_hold_the_sample_hashes_that_are_computed_for_others(project):
    project.configure("""
        evaluators: {e: {use: contains_keyword, keyword: the}}
        monitors: {m: {evaluators: [e], sample: 0.3}}
    """)
    table = project.store.folder.tables["spans"]
    for first in (1, 41):
        project.send(*(span(output="the end", trace_id=n // 2 + 1, span_id=n) for n in range(first, first + 40)))
    project.cli("backfill", "m")

    def figures():
        report = project.cli("report", "m", "--json").out  # the order of a sum moves its last bit
        return project.ledger(), json.loads(report, parse_float=lambda text: round(float(text), 14))

    before = figures()

    for _ in range(2):  # the second time, the rows come from a file that has the column
        oldest = table.files()[0]
        table.replace([oldest], read_file(oldest.path), data_change=False, compression=TIGHT)

    assert [file.has_trace_hashes for file in table.files()] == [True, False]
    agreeing = f"SELECT count(*), count(*) FILTER (trace_hash = {sample_hash('trace_id')}) FROM hashed_spans"
    assert project.sql(agreeing) == [(80, 80)]
    assert 0 < before[0]["scored"] < before[0]["not_sampled"]
    assert figures() == before


def test_long_texts_get_pages_of_fewer_rows_and_large_rows_smaller_groups(tmp_path):
    def layout(size):
        rows = pa.table({"output": ["x" * size] * 10})
        write_file(tmp_path / "rows.parquet", rows.schema, [rows])
        return tight_for([pq.read_metadata(tmp_path / "rows.parquet")])

    short, long, large = map(layout, (100, 2_000, 500_000))

    assert short == TIGHT
    assert QUICK.page_rows < long.page_rows < TIGHT.page_rows
    assert (long.group_bytes, large.group_bytes) == (TIGHT.group_bytes, QUICK.group_bytes)


def test_a_flood_ends_when_its_rows_are_no_longer_recent(project):
    tables = project.store.folder.tables.values()
    project.send(span())
    assert not compaction.is_flood(tables, now_s=project.store.folder.inbox.clock() + 1)

    project.send(*(span(kind=None) for _ in range(compaction.FLOOD_ROWS_PER_S * compaction.FLOOD_S)))
    arrived_s = project.store.folder.tables["spans"].newest_seq() / 1e6

    assert compaction.is_flood(tables, now_s=arrived_s)
    assert not compaction.is_flood(tables, now_s=arrived_s + compaction.FLOOD_S)


def test_a_value_larger_than_a_page_survives_a_merge(project):
    text = "long " * (QUICK.page_bytes // 4)
    for number in range(compaction.TIERS[0].files):
        project.send(span(kind="TOOL", output=text if number == 1 else "short"))

    assert len(project.store.folder.tables["spans"].files()) == 1
    assert project.sql("SELECT count(*) FROM spans WHERE output = ?", text) == [(1,)]


def test_a_long_trickle_leaves_few_small_files_and_every_row(project):
    table, counts = project.store.folder.tables["spans"], []
    for number in range(120):
        project.send(span(kind="TOOL", output=random.Random(number).randbytes(50_000).hex()))
        counts.append(sum(file.size < compaction.FULL_BYTES for file in table.files()))

    assert max(counts) < compaction.TIERS[0].files + compaction.TIERS[1].files + 4
    assert project.sql("SELECT count(DISTINCT span_id), count(*) FROM spans") == [(120, 120)]


def test_row_groups_do_not_grow_from_one_merge_to_the_next(tmp_path):
    half, full = (pa.table({"text": ["x" * (QUICK.group_bytes // 100)] * count}) for count in (50, 100))

    write_file(tmp_path / "merged.parquet", full.schema, [half, full, half, half])

    assert [group.num_rows for group in read_file(tmp_path / "merged.parquet")] == [50, 100, 100]


def test_large_rows_get_small_row_groups_of_their_own(tmp_path):
    rows = pa.table({"text": ["x" * size for size in (1, 1, 3 << 20, 3 << 20, 3 << 20, 1, 9 << 20)]})

    write_file(tmp_path / "mixed.parquet", rows.schema, [rows])

    groups = list(read_file(tmp_path / "mixed.parquet"))
    assert ([group.num_rows for group in groups], pa.concat_tables(groups)) == ([2, 2, 1, 1, 1], rows)


def test_a_repeat_with_a_new_time_is_found_among_new_rows_that_were_merged_with_an_old_one(project):
    table = project.store.folder.tables["spans"]
    project.send(span())
    project.send(*(span(kind=None) for _ in range(50_000)))
    for number in range(1, compaction.TIERS[0].files):
        project.send(span(trace_id=number, span_id=1))
    assert [file.rows for file in table.files()] == [compaction.TIERS[0].files, 50_000]

    project.send(span(trace_id=1, span_id=1))

    assert project.sql("SELECT count(*) - count(DISTINCT (trace_id, span_id)) FROM spans") == [(0,)]
