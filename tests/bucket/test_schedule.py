import re
import time

import pytest

from spanjudge import Store
from spanjudge.storage.backup_log import note_success
from tests.otlp import request, span
from tests.server import eventually

pytestmark = pytest.mark.slow


def test_a_server_backs_up_on_its_schedule_and_tells_how_that_went(project, s3, url):
    def gauge(name):
        return float(
            re.search(rf"^spanjudge_backup_{name} (.+)$", server.request("GET", "/metrics")[-1].decode(), re.M)[1]
        )

    project.configure("backup: {to: 's3://absent/p', every: 1h}")
    server = project.serve()
    server.export(request(span("a")))
    eventually(lambda: gauge("error"))
    assert "NoSuchBucket" in project.cli("status", "--url", server.url).err
    assert (gauge("timestamp_seconds"), server.request("GET", "/healthz")[0]) == (0, 200)

    project.configure(f"backup: {{to: '{url}', every: 1h}}")
    eventually(lambda: gauge("timestamp_seconds"))

    assert gauge("error") == 0
    status = project.cli("status", "--url", server.url)
    assert (f"last backed up to {url}" in status.out, status.err) == (True, "")
    assert Store(url).rows("SELECT name FROM spans") == [{"name": "a"}]
    assert len([each for each in s3.exchanges if each.method == "PUT" and each.path.endswith(".json")]) == 1

    server.export(request(span("b")))
    note_success(project.store.folder.path, url, (began_s := time.time()) - 601)
    project.configure(f"backup: {{to: '{url}', every: 10m}}")
    eventually(lambda: gauge("timestamp_seconds") > began_s)
    assert len(Store(url).traces()) == 2
