import os
import secrets
import shutil

import pytest

from tests.s3 import BUCKET, s3_server


@pytest.fixture(scope="session")
def running_s3(tmp_path_factory):
    if not shutil.which("minio"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the S3 tests need `minio`: conda-forge's minio-server")
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(running_s3, monkeypatch):
    running_s3.reset()
    for name, value in running_s3.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("spanjudge.storage.bucket.client.RETRIES", 1)
    return running_s3


@pytest.fixture
def url(s3):
    return f"s3://{BUCKET}/{secrets.token_hex(4)}/é b"
