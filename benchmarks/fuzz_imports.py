"""Fuzzes what other tools' formats bring: an input is refused with a reason, or it is stored and can be read back.

    python -m benchmarks.fuzz_imports files 120     # `import`, for so many seconds
    python -m benchmarks.fuzz_imports routes 120    # the routes for Phoenix's and Langfuse's clients

Each input is a sample from tests/fixtures with a few values changed, since random bytes would seldom reach a reader.
A third argument is the seed.
"""

import csv
import io
import json
import random
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import KEYWORD, scratch
from spanjudge.storage.layout import dead_letters
from tests.otlp import span
from tests.project import Project

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures"
ODD: list[Any] = [
    *(None, True, 0, -1, 0.5, 2**31, 2**63, -(2**63), 10**30, 10**400, 1e308, 1e-320, float("nan"), float("inf")),
    *("", " ", "\0", "\ud83d", "é" * 900, "0" * 32, "1" * 16, "9" * 5_000, "1e999", "NaN", "null", "true", "{", '"'),
    *("0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59Z", "2026-02-30 00:00:00", "[" * 3_000, "[1]", "{1: {2}}"),
    *("{'a': b'x', (1,): 1j}", '{"a": 1e999}', "session", "document", "error", "BOOLEAN", "CATEGORICAL", "TEXT"),
    *([], {}, [None], [[]], [{}], ["a", 1], {"": None}, {"\ud83d": 1}, {"kind": "x", "id": 1}, {"a": 10**30}),
    json.loads("[" * 300 + "]" * 300),
    json.loads('{"a":' * 300 + "1" + "}" * 300),
]


def changed(value: Any, rng: random.Random) -> Any:
    """With one value replaced, removed or copied from its neighbour. That may be inside JSON which a text holds."""
    if isinstance(value, str) and value[:2] in ('{"', "[{") and rng.random() < 0.8:
        try:
            return json.dumps(changed(json.loads(value), rng))
        except ValueError:
            pass
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.05:
        return rng.choice(ODD)
    copy, keys = value.copy(), list(value if isinstance(value, dict) else range(len(value)))
    key, draw = rng.choice(keys), rng.random()
    if draw < 0.04:
        del copy[key]
    else:
        copy[key] = value[rng.choice(keys)] if draw < 0.08 else changed(value[key], rng)
    return copy


def records(path: Path) -> list[Any]:
    if path.suffix == ".parquet":
        return list(pq.read_table(path).to_pylist())
    if path.suffix == ".csv":
        return list(csv.DictReader(io.StringIO(path.read_text())))
    return list(map(json.loads, path.read_text().splitlines() if path.suffix == ".jsonl" else [path.read_text()]))


def write(rows: list[Any], path: Path) -> None:
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
        return
    with path.open("w", errors="replace", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def files(project: Project, rng: random.Random) -> Iterator[Callable[[], bool]]:
    project.send(span(output="the", session_id="s", documents=["a"]))
    project.cli("backfill", "m", "--config", project.path / "spanjudge.yaml", "--data", project.store.folder.path)
    project.cli("export", own := project.path / "own.jsonl", "--data", project.store.folder.path)
    paths = [path for path in (FIXTURES / "exports").glob("*/*") if path.suffix != ".pb"] + [own] * 5
    samples = [(path.suffix, records(path)) for path in paths]

    def attempt(path: Path) -> bool:
        imported = project.store.workspace.lifecycle.import_files([path])
        "".join(imported.errors + imported.warnings).encode()
        return not imported.errors

    while True:
        suffix, rows = rng.choice(samples)
        row = rng.choice(rows)
        for _ in range(rng.randint(1, 3)):
            row = changed(row, rng)
        try:
            write([row], path := project.path / f"changed{suffix}")
        except (pa.ArrowException, ValueError, TypeError, OverflowError, AttributeError, csv.Error, OSError):
            continue  # the format cannot hold it
        yield lambda: attempt(path)


def routes(project: Project, rng: random.Random) -> Iterator[Callable[[], bool]]:
    server = project.serve()
    samples = [sent for path in (FIXTURES / "clients").glob("*.jsonl") for sent in records(path) if sent["body"]]

    def attempt(path: str, body: bytes) -> bool:
        status = server.request("POST", path, body, {"Content-Type": "application/json"})[0]
        assert status < 500, (path, body[:1_000], server.log[-1_500:])
        return status < 300 and status != 207

    while True:
        sent = rng.choice(samples)
        body = changed(changed(sent["body"], rng) if rng.random() < 0.3 else sent["body"], rng)
        yield lambda: attempt(sent["path"].partition("?")[0], json.dumps(body).encode())  # noqa: B023


def main(target: str, seconds: str, seed: str = "0") -> int:
    faults: dict[object, str] = {}
    with scratch(KEYWORD) as project:
        runs, stored, end = 0, 0, time.monotonic() + float(seconds)
        for attempt in {"files": files, "routes": routes}[target](project, random.Random(seed)):
            runs += 1
            try:
                stored += attempt()
            except Exception as error:
                text = traceback.format_exc(-4)
                faults.setdefault((type(error), text.splitlines()[1], str(error)[-40:]), text[-3_000:])
            if time.monotonic() > end:
                break
        for view in ("spans", "traces", "annotations", "results"):
            project.store.rows(f"FROM {view}")
        project.cli("export", project.path / "all.jsonl", "--data", project.store.folder.path)
        dead = dead_letters(project.store.folder.path)
    summary = f"{runs} runs, {stored} accepted, {len(faults)} kinds of fault, {len(dead)} dead letters"
    print(*faults.values(), summary, sep="\n")
    return int(bool(faults or dead))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
