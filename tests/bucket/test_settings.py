"""None of these gets as far as a client."""

from urllib.parse import urlsplit

import pytest

from spanjudge.storage.bucket.client import Bucket
from tests.otlp import span

KEYS = {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "hush"}


@pytest.mark.parametrize(
    ("env", "url", "message"),
    [
        ({}, "s3://bucket/p", "no credentials for s3://bucket/p"),
        (KEYS | {"AWS_ACCESS_KEY_ID": ""}, "s3://bucket/p", "no credentials"),
        ({"AWS_ROLE_ARN": "r", "AWS_SKIP_SIGNATURE": "false"}, "s3://bucket/p", "no credentials"),
        ({"AWS_PROFILE": "work"}, "s3://bucket/p", "AWS_PROFILE is not read"),
        (KEYS | {"AWS_ENDPOINT_URL": "127.0.0.1:9000"}, "s3://bucket/p", "AWS_ENDPOINT_URL must be an address"),
        (KEYS | {"AWS_SECRET_ACCESS_KEY": "hush\r"}, "s3://bucket/p", "AWS_SECRET_ACCESS_KEY holds a line break"),
        (KEYS, "s3://a:hush@bucket/p", "s3://BUCKET/PREFIX"),
        (KEYS | {"AWS_REGION": ""}, "s3://bucket/p", "AWS_REGION must be a region"),
        (KEYS, "s3://", "s3://BUCKET/PREFIX"),
        (KEYS, "s3://bucket/../p", "cannot be a prefix"),
    ],
)
def test_bad_settings_are_refused_before_any_request(project, monkeypatch, env, url, message):
    monkeypatch.setattr("spanjudge.storage.bucket.client.S3Store", lambda *_, **__: pytest.fail("a client was made"))
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    project.send(span())

    for command in (("backup", url), ("restore", url, "new"), ("sql", "SELECT 1", "--data", url)):
        said = project.cli(*command, code=2).err
        assert message in said
        assert "hush" not in said
    assert [path.name for path in project.path.iterdir()] == [".spanjudge"]


def test_a_credentials_file_is_said_not_to_be_read(project, monkeypatch):
    monkeypatch.setattr("spanjudge.storage.bucket.client.S3Store", lambda *_, **__: pytest.fail("a client was made"))
    monkeypatch.setenv("HOME", str(project.path))
    assert "not read" not in project.cli("restore", "s3://bucket/p", "new", code=2).err

    (project.path / ".aws").mkdir()
    project.write(".aws/credentials", "[default]")
    assert "~/.aws is not read; `aws configure" in project.cli("restore", "s3://bucket/p", "new", code=2).err


@pytest.mark.parametrize(
    ("section", "message"),
    [("{to: /backups}", "write s3://BUCKET/PREFIX"), ("{to: 's3://bk/p', every: 24}", "its unit")],
)
def test_a_bad_schedule_is_refused(project, section, message):
    project.configure(f"backup: {section}")
    assert message in project.cli("status", code=2).err


def test_the_library_is_left_no_metadata_address_to_fall_back_on(monkeypatch):
    given = []
    monkeypatch.setattr("spanjudge.storage.bucket.client.S3Store", lambda *_, config, **__: given.append(config))
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")

    Bucket("s3://bucket/p")

    assert [urlsplit(config["metadata_endpoint"])[:2] for config in given] == [("file", "")] * 2
