"""A real InfluxDB 1.x on loopback, which keeps its data over a restart."""

import json
import urllib.parse
import urllib.request

import pytest

from glideway.server.sinks.http import basic_auth
from tests.support import free_port
from tests.system.graphite import Service

SETTINGS = """
reporting-enabled = false
bind-address = "127.0.0.1:{backup_port}"
[meta]
dir = "{folder}/meta"
[data]
dir = "{folder}/data"
wal-dir = "{folder}/wal"
query-log-enabled = false
[monitor]
store-enabled = false
[http]
bind-address = "127.0.0.1:{port}"
auth-enabled = {auth}
"""


class InfluxDB(Service):
    """`start`, `stop` and `kill` it. `settings` is the table for a server's settings file."""

    def __init__(self, folder, password=None):
        folder.mkdir(exist_ok=True)
        port, file = free_port(), folder / "influxdb.conf"
        auth = "true" if password else "false"
        file.write_text(
            SETTINGS.format(folder=folder, port=port, backup_port=free_port(), auth=auth)
        )
        super().__init__(folder / "influxdb.log", port, ["influxd", "-config", file])
        self.url, self.database = f"http://{self.address}", "galaxy"
        self.password, self.headers = password, {}
        self.settings = f'[influxdb]\nurl = "{self.url}"\ndatabase = "{self.database}"\n'
        if password:
            self.password_file = folder / "password"
            self.password_file.write_text(f"{password}\n")
            self.settings += f'user = "writer"\npassword_file = "{self.password_file}"\n'

    def start(self):
        super().start()
        if self.password and not self.headers:
            self.query(f"CREATE USER writer WITH PASSWORD '{self.password}' WITH ALL PRIVILEGES")
            self.headers = basic_auth("writer", self.password_file)
        self.query(f'CREATE DATABASE "{self.database}"')
        return self

    def query(self, text, **parameters):
        """Rows as dicts, with times in milliseconds. `$name` in the text is a parameter."""
        form = {"q": text, "db": self.database, "epoch": "ms", "params": json.dumps(parameters)}
        (result,) = json.loads(self._post("/query", urllib.parse.urlencode(form)))["results"]
        assert "error" not in result, result
        return [
            {**series.get("tags", {}), **dict(zip(series["columns"], values, strict=True))}
            for series in result.get("series", [])
            for values in series.get("values", [])
        ]

    def last(self, field, destination):
        """As the TPV metascheduler asks. None if there is no such point."""
        text = f'SELECT last("{field}") FROM htcondor_cluster_usage WHERE destination_id = $name'
        return next((row["last"] for row in self.query(text, name=destination)), None)

    def write(self, lines):
        self._post(f"/write?db={self.database}", lines)

    def _post(self, path, body):
        request = urllib.request.Request(self.url + path, body.encode(), self.headers)
        with urllib.request.urlopen(request, timeout=30) as reply:
            return reply.read()


@pytest.fixture
def influxdb(tmp_path):
    service = InfluxDB(tmp_path / "influxdb")
    try:
        yield service.start()
    finally:
        service.kill()
