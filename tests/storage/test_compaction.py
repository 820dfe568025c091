import random

import pyarrow as pa
import pytest

from spanjudge.storage import compaction
from spanjudge.storage.parquet import QUICK, ROW_GROUP_BYTES, TIGHT, read_file, write_file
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


@pytest.mark.parametrize(("apart_us", "compression"), [(10**6, TIGHT), (1, QUICK)])
def test_the_last_merge_is_tight_only_for_rows_that_came_at_leisure(project, tmp_path, apart_us, compression):
    project.send(span(kind="TOOL", output=noise(compaction.FULL_BYTES // 10)))
    table = project.store.folder.tables["spans"]
    (row,) = read_file(table.files()[0].path)
    seqs = [row["seq"][0].as_py() + number * apart_us for number in range(compaction.TIERS[0].files)]
    rows = [row.set_column(row.column_names.index("seq"), row.field("seq"), [[seq]]) for seq in seqs]
    for seq, each in zip(seqs[1:], rows[1:], strict=True):
        table.append(each, position=seq)
    sizes = {}
    for each in (QUICK, TIGHT):
        write_file(tmp_path / "alone.parquet", table.schema, rows, each)
        sizes[each] = (tmp_path / "alone.parquet").stat().st_size

    assert compaction.compact(table)

    (merged,) = table.files()
    assert merged.size == sizes[compression]
    assert sizes[TIGHT] != sizes[QUICK]
    assert pa.concat_tables(read_file(merged.path)) == pa.concat_tables(rows)


def test_a_value_larger_than_a_page_survives_a_merge(project):
    text = "long " * (TIGHT.page_bytes // 4)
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
    half, full = (pa.table({"text": ["x" * (ROW_GROUP_BYTES // 100)] * count}) for count in (50, 100))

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
