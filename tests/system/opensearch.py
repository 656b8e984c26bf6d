"""A real OpenSearch on loopback. Import the `opensearch` fixture."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from glideway.server.sinks.http import HttpTarget
from tests.support import eventually, free_port, is_listening
from tests.system.htcondor import USER, as_user

PREFIX = Path("/opt/opensearch")
CONFIG = """
discovery.type: single-node
network.host: 127.0.0.1
http.port: {port}
cluster.routing.allocation.disk.threshold_enabled: false
"""


class OpenSearch:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"
        self._target = HttpTarget(self.url, {}, None, "OpenSearch")

    def call(self, method, path, body=None):
        data = body and json.dumps(body).encode()
        status, reply = self._target.request(method, path, data, "application/json")
        assert status == 200, reply
        return json.loads(reply)

    def search(self, index, **exactly):
        self.call("POST", f"/{index}/_refresh")
        terms = [{"term": {key: value}} for key, value in exactly.items()]
        found = self.call("POST", f"/{index}/_search", {"query": {"bool": {"filter": terms}}})
        return [hit["_source"] for hit in found["hits"]["hits"]]


def make_home(home, port):
    """The installed one is not the user's to write, and lacks `plugins`."""
    installed = PREFIX / "libexec" / "opensearch"
    for name in "bin", "config":
        shutil.copytree(installed / name, home / name)
    for name in "plugins", "logs":
        (home / name).mkdir()
    for path in installed.iterdir():
        if not (home / path.name).exists() and path.name != "data":
            (home / path.name).symlink_to(path)
    (home / "config" / "opensearch.yml").write_text(CONFIG.format(port=port))
    subprocess.run(["chown", "-hR", USER, home], check=True)


@pytest.fixture(scope="module")
def opensearch():
    with tempfile.TemporaryDirectory() as folder:
        home, port = Path(folder), free_port()
        make_home(home, port)
        options = as_user(  # it refuses to run as root
            OPENSEARCH_JAVA_HOME=os.fspath(PREFIX / "lib" / "jvm"),
            OPENSEARCH_JAVA_OPTS="-Xms512m -Xmx512m -XX:TieredStopAtLevel=1",
        )
        with (home / "output").open("w") as log:
            process = subprocess.Popen([home / "bin/opensearch"], stdout=log, stderr=log, **options)
        try:
            eventually(lambda: is_listening(port) or process.poll() is not None, timeout=240)
            assert process.poll() is None, (home / "output").read_text()
            service = OpenSearch(port)
            eventually(lambda: service.call("GET", "/_cluster/health?wait_for_status=yellow"), 60)
            yield service
        finally:
            process.kill()
            process.wait()
