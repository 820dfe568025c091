import pytest

from spanjudge.errors import UsageError
from spanjudge.execution.shipping import MAX_BYTES, copy_code
from spanjudge.store import Store


def test_only_modules_and_packages_are_shipped(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    wanted = {"checks.py", "plain/more.py", "rules/__init__.py", "rules/word-lists/en.txt"}
    unwanted = {".env", ".hidden.py", ".git/hook.py", "server.key", "plain/export.csv", "rules/.env"}
    unwanted |= {"env/pyvenv.cfg", "env/lib/site.py", "conda/conda-meta/history", "conda/site.py"}
    for name in wanted | unwanted | {"rules/__pycache__/old.pyc"}:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).touch()
    Store(source / "rules" / "data").sql("FROM spans")
    (source / "rules" / "loop").symlink_to(source)

    copy_code(source, target)

    assert {str(path.relative_to(target)) for path in target.rglob("*") if path.is_file()} == wanted


def test_too_much_to_ship_is_refused_by_name(tmp_path):
    (package := tmp_path / "source" / "rules").mkdir(parents=True)
    (package / "__init__.py").touch()
    with (package / "model.bin").open("wb") as file:
        file.truncate(MAX_BYTES + 1)

    with pytest.raises(UsageError, match=r"model\.bin"):
        copy_code(package.parent, tmp_path / "target")
